"""The four workloads: how each is run, and the most that a machine allows it."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.roofline import Cost, Roofline
from benchmarks.servers import Server
from benchmarks.workspace import wikitext
from selfright.text.tokenization.tokenizer import Tokenizer

_RECOMPUTED = 16  # how much of a cached prompt an engine may compute again: one page


class Prompts:
    """Consecutive pieces of real text, as token ids. No two start with the same four tokens."""

    def __init__(self, model: Path) -> None:
        self._tokenizer = Tokenizer.load(model)
        self._paragraphs = iter(wikitext().split("\n \n"))
        self._tokens: list[int] = []
        self._starts: set[tuple[int, ...]] = set()

    def take(self, length: int) -> list[int]:
        while True:
            while len(self._tokens) < length:
                self._tokens += self._tokenizer.encode(
                    next(self._paragraphs), add_special_tokens=False
                )
            prompt, self._tokens = self._tokens[:length], self._tokens[length:]
            if tuple(prompt[:4]) not in self._starts:
                self._starts.add(tuple(prompt[:4]))
                return prompt


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    prompt: int
    output: int
    cached: bool = False  # every round has the same prompt, which is computed beforehand

    @property
    def counted(self) -> int:
        """Prompt tokens count where only one token comes out, and otherwise output tokens."""
        return self.clients * (self.prompt if self.output == 1 else self.output)

    def prompts(self, source: Prompts, rounds: int) -> list[list[list[int]]]:
        if self.cached:
            return [[source.take(self.prompt)]] * rounds
        return [[source.take(self.prompt) for _ in range(self.clients)] for _ in range(rounds)]

    def run(self, server: Server, prompts: list[list[int]], seed: int) -> float:
        """Tokens a second, over the wall time of the whole round."""
        with ThreadPoolExecutor(self.clients) as pool:
            start = time.perf_counter()
            usages = list(pool.map(lambda ids: server.complete(ids, self.output, seed), prompts))
            seconds = time.perf_counter() - start
        for usage in usages:
            hit = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            if (self.prompt - hit if self.cached else hit) > _RECOMPUTED:
                raise RuntimeError(
                    f"{server.name} took {hit} of {self.prompt} prompt tokens from its cache, "
                    f"which is not the {self.name} workload."
                )
        return self.counted / seconds

    def limit(self, cost: Cost, roofline: Roofline, drafted: float = 0) -> float:
        """`drafted` of a round's tokens were accepted drafts, which need no step of their own."""
        known = self.prompt - 1 if self.cached else 0
        seconds = cost.seconds(roofline, self.clients, known, self.prompt - known)
        if steps := self.output - 1 - drafted / self.clients:
            tokens = (self.output - 1) / steps
            context = self.prompt + (self.output - 1 - tokens) / 2  # on average
            seconds += steps * cost.seconds(roofline, self.clients, context, tokens)
        return self.counted / seconds


# deep runs last, so that its long prompt is in neither engine's cache during the others.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("prefill", clients=1, prompt=512, output=1),
        Workload("decode", clients=1, prompt=4, output=96),
        Workload("batch", clients=16, prompt=64, output=64),
        Workload("deep", clients=1, prompt=3072, output=48, cached=True),
    )
}
