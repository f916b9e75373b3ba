"""Sends streamed requests to a server on a schedule, and times what comes back."""

from __future__ import annotations

import itertools
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from selfright.bench.datasets import Sample
from selfright.bench.openai_client import OpenAIClient
from selfright.protocol.errors import RequestFailedError

MAX_CONCURRENCY = 4096  # each open stream takes a thread


@dataclass
class Timing:
    """One request. Its times are seconds since it was sent."""

    input_tokens: int
    output_tokens: int = 0
    cached: int = 0  # of the input tokens, if the server says
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carry output
    seconds: float = 0.0
    error: str | None = None

    def times(self, metric: str) -> list[float]:
        first, gaps = self.arrivals[0], self.output_tokens - 1
        if metric == "itl":
            return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]
        if metric == "tpot":
            return [(self.seconds - first) / gaps] if gaps > 0 else []
        return [first if metric == "ttft" else self.seconds]


def time_request(client: OpenAIClient, route: str, body: dict[str, Any], sample: Sample) -> Timing:
    prompt: dict[str, Any] = {"prompt": sample.text}
    if route.endswith("chat/completions"):
        prompt = {"messages": [{"role": "user", "content": sample.text}]}
    prompt |= {"max_tokens": sample.output_len, "stream_options": {"include_usage": True}}
    timing = Timing(len(sample.tokens))
    usage: dict[str, Any] = {}
    start = time.perf_counter()
    try:
        for chunk in client.stream(route, prompt | body):
            timing.seconds = time.perf_counter() - start
            if any(map(_has_output, chunk["choices"])):
                timing.arrivals.append(timing.seconds)
            usage = chunk.get("usage") or usage
        timing.input_tokens = int(usage.get("prompt_tokens", timing.input_tokens))
        timing.output_tokens = int(usage.get("completion_tokens", len(timing.arrivals)))
        timing.cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    except RequestFailedError as error:
        timing.error = str(error)
    except (AttributeError, TypeError, ValueError):
        timing.error = "The reply's chunks are not those of an OpenAI server."
    timing.arrivals = timing.arrivals or [timing.seconds]  # its tokens had no text
    return timing


def _has_output(choice: dict[str, Any]) -> bool:
    """Some servers send a role before any token, and all may send a finish reason after."""
    delta = choice.get("delta") or {}
    parts = ("content", "reasoning", "reasoning_content", "tool_calls")
    return bool(choice.get("text") or any(delta.get(part) for part in parts))


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Gaps follow a gamma distribution: Poisson at a burstiness of 1, and burstier below it."""
    if math.isinf(rate):
        return [0.0] * count
    chance = random.Random(seed)
    gaps = (chance.gammavariate(burstiness, 1 / (rate * burstiness)) for _ in range(count - 1))
    return list(itertools.accumulate(gaps, initial=0.0))


def run_load(
    send: Callable[[Sample], Timing],
    samples: Sequence[Sample],
    arrivals: Sequence[float],
    concurrency: int,
    progress: bool,
) -> tuple[float, list[Timing]]:
    """The seconds that it took, and each sample's timing."""
    timings: list[Timing] = [Timing(0, error="It was never answered.")] * len(samples)
    due: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    bar = tqdm(total=len(samples), disable=None if progress else True)

    def client() -> None:
        while (index := due.get()) is not None:
            timings[index] = send(samples[index])
            bar.update()

    # Daemons, so that Ctrl-C does not wait for the streams.
    count = min(concurrency, len(samples))
    clients = [threading.Thread(target=client, daemon=True) for _ in range(count)]
    for thread in clients:
        thread.start()
    start = time.perf_counter()
    for index, arrival in enumerate(arrivals):
        if (wait := start + arrival - time.perf_counter()) > 0:
            time.sleep(wait)
        due.put(index)
    for _ in clients:
        due.put(None)
    for thread in clients:
        thread.join()
    bar.close()
    return time.perf_counter() - start, timings
