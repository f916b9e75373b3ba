"""Beam search, one token at a time. The prefix cache makes each step cheap."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from selfright.lora.request import LoRARequest
from selfright.outputs import BeamSearchOutput, BeamSearchSequence, Logprob
from selfright.protocol.errors import RequestError
from selfright.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine
    from selfright.frontend.requests.preparation import CheckedParams
    from selfright.frontend.requests.request import Request


def search_beams(
    engine: Engine, prompts: Sequence[tuple[Any, LoRARequest | None]], params: BeamSearchParams
) -> list[BeamSearchOutput]:
    """Each prompt comes with its adapter."""
    # Twice the width, so that enough candidates go on even if some of them end.
    candidates, limit = 2 * params.beam_width, engine.config.max_logprobs
    if limit != -1 and candidates > limit:
        raise RequestError(
            f"A beam_width of {params.beam_width} needs {candidates} logprobs, but the limit is "
            f"{limit}. Build the LLM with max_logprobs={candidates}.",
            "beam_width",
        )
    one_token = SamplingParams(
        temperature=0, max_tokens=1, logprobs=candidates, ignore_eos=params.ignore_eos
    )
    step = engine.check(one_token, RequestOutputKind.FINAL_ONLY)
    searches = [_Search(engine, *entry, params, step) for entry in prompts]
    while running := [search for search in searches if search.beams]:
        rankings = iter(_next_tokens(engine, [r for search in running for r in search.requests()]))
        for search in running:
            search.extend([next(rankings) for _ in search.beams])
    return [search.output() for search in searches]


def _next_tokens(engine: Engine, requests: list[Request]) -> list[dict[int, Logprob]]:
    with contextlib.closing(engine.run(requests)) as outputs:
        for _ in outputs:
            pass
    for request in requests:
        if request.error:
            raise request.error
    return [request.choices[0].logprobs[0] for request in requests]


class _Search:
    """One prompt's beams. Until the end, their `tokens` are only the generated ones."""

    def __init__(
        self,
        engine: Engine,
        prompt: Any,
        adapter: LoRARequest | None,
        params: BeamSearchParams,
        step: CheckedParams,
    ) -> None:
        self._engine, self._params, self._step = engine, params, step
        self._adapter = adapter
        self._first = engine.prepare(prompt, step, "beam")
        self._tokens = self._first.prompt_token_ids
        self._extras: Any = dict(prompt) if isinstance(prompt, Mapping) else {}
        if self._first.images:  # each request expands their placeholders anew
            given = prompt.get("prompt_token_ids")
            self._tokens = engine.encode(prompt["prompt"]) if given is None else list(given)
        room = engine.max_model_len - len(self._first.prompt_token_ids)
        self._max_tokens = min(params.max_tokens, room)
        self.beams = [BeamSearchSequence([], [])]
        self._ended: list[BeamSearchSequence] = []

    def requests(self) -> list[Request]:
        return [
            self._engine.prepare(
                self._extras | {"prompt_token_ids": self._tokens + beam.tokens},
                self._step,
                "beam",
                lora_request=self._adapter,
            )
            for beam in self.beams
        ]

    def extend(self, rankings: Sequence[dict[int, Logprob]]) -> None:
        going_on = []
        for beam, ranking in zip(self.beams, rankings, strict=True):
            for token, entry in ranking.items():
                ends = token in self._first.end_tokens
                kept = [] if ends and not self._params.include_stop_str_in_output else [token]
                longer = BeamSearchSequence(
                    beam.tokens + kept, [*beam.logprobs, ranking], beam.cum_logprob + entry.logprob
                )
                if ends:
                    self._ended.append(replace(longer, finish_reason="stop"))
                else:
                    going_on.append(longer)
        self.beams = self._best(going_on)
        if self.beams and len(self.beams[0].tokens) == self._max_tokens:
            self._ended += [replace(beam, finish_reason="length") for beam in self.beams]
            self.beams = []
        self._ended = self._best(self._ended)

    def output(self) -> BeamSearchOutput:
        tokenizer = self._engine.tokenizer
        for beam in self._ended:
            beam.tokens = self._first.prompt_token_ids + beam.tokens
            beam.text = None if tokenizer is None else tokenizer.decode(beam.tokens)
        return BeamSearchOutput(self._ended)

    def _best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        def score(beam: BeamSearchSequence) -> float:
            return float(beam.cum_logprob / len(beam.logprobs) ** self._params.length_penalty)

        return heapq.nlargest(self._params.beam_width, beams, key=score)
