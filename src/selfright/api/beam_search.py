"""Beam search, one token at a time. The prefix cache makes each step cheap."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from selfright.lora.request import LoRARequest
from selfright.outputs import BeamSearchOutput, BeamSearchSequence
from selfright.protocol.errors import RequestError
from selfright.protocol.messages import Sampling
from selfright.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine
    from selfright.frontend.requests.generation import GenerationRequest
    from selfright.frontend.requests.request import Request, Series


def search_beams(
    engine: Engine, prompts: Sequence[tuple[Any, LoRARequest | None]], params: BeamSearchParams
) -> list[BeamSearchOutput]:
    """Each prompt comes with its adapter."""
    check_width("beam_width", params.beam_width, engine.config.max_logprobs)
    plain = SamplingParams(
        max_tokens=params.max_tokens,
        ignore_eos=params.ignore_eos,
        allowed_token_ids=params.allowed_token_ids,
    )
    checked = engine.check(plain, RequestOutputKind.FINAL_ONLY)
    searches = [
        BeamSearch(engine.prepare(prompt, checked, "beam", lora_request=adapter), params)
        for prompt, adapter in prompts
    ]
    with engine.series() as series:
        while running := [search for search in searches if search.beams]:
            steps = [search.next_requests() for search in running]
            _run(engine, [request for requests in steps for request in requests], series)
            for search, requests in zip(running, steps, strict=True):
                search.extend(requests)
    for search in searches:
        for beam in search.ended:
            beam.tokens = search.prompt.prompt_token_ids + beam.tokens
            if engine.tokenizer is not None:
                beam.text = engine.tokenizer.decode(beam.tokens, params.skip_special_tokens)
    return [BeamSearchOutput(search.ended) for search in searches]


def check_width(name: str, width: int, max_logprobs: int) -> None:
    if max_logprobs != -1 and 2 * width > max_logprobs:
        raise RequestError(
            f"Beam search with {name} {width} needs {2 * width} logprobs, but the limit is "
            f"{max_logprobs}. Start the engine with max_logprobs={2 * width} (--max-logprobs).",
            name,
        )


def _run(engine: Engine, requests: list[Request], series: Series) -> None:
    with contextlib.closing(engine.run(requests, series)) as outputs:
        for _ in outputs:
            pass
    for request in requests:
        if request.error:
            raise request.error


class BeamSearch:
    """One prompt's beams, whose `tokens` are only the generated ones.

    While there are `beams`, run `next_requests()` and give them to `extend`. `prompt` never runs.
    """

    def __init__(self, prompt: Request, params: BeamSearchParams) -> None:
        self.prompt = cast("GenerationRequest", prompt)
        self.beams = [BeamSearchSequence([], [])]
        self.ended: list[BeamSearchSequence] = []  # best first
        self._params = params
        asked = self.prompt.sampling
        self._allowed = asked.allowed_token_ids
        self._step = Sampling(
            seed=0,
            max_tokens=1,
            vocab_limit=asked.vocab_limit,
            draw_options={"temperature": 0.0},
            # Twice the width, so that enough candidates go on even if some of them end.
            logprobs=0 if self._allowed else max(2 * params.beam_width, asked.logprobs or 0),
            logprob_token_ids=tuple(t for t in self._allowed or () if t < asked.vocab_limit),
            allowed_token_ids=self._allowed,
        )

    def next_requests(self) -> list[Request]:
        return [self.prompt.followed_by(beam.tokens, self._step) for beam in self.beams]

    def extend(self, finished: Sequence[Request]) -> None:
        going_on = []
        for beam, request in zip(self.beams, finished, strict=True):
            ranking = request.choices[0].logprobs[0]
            likeliest = heapq.nlargest(
                2 * self._params.beam_width, ranking.items(), key=lambda item: item[1].logprob
            )
            for token, entry in likeliest:
                ends = token in self.prompt.end_tokens
                kept = [] if ends and not self._params.include_stop_str_in_output else [token]
                longer = BeamSearchSequence(
                    beam.tokens + kept, [*beam.logprobs, ranking], beam.cum_logprob + entry.logprob
                )
                if ends:
                    self.ended.append(replace(longer, finish_reason="stop"))
                else:
                    going_on.append(longer)
        self.beams = self._best(going_on)
        if self.beams and len(self.beams[0].tokens) == self.prompt.max_tokens:
            self.ended += [replace(beam, finish_reason="length") for beam in self.beams]
            self.beams = []
        self.ended = self._best(self.ended)

    def _best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        def score(beam: BeamSearchSequence) -> float:
            return float(beam.cum_logprob / len(beam.logprobs) ** self._params.length_penalty)

        return heapq.nlargest(self._params.beam_width, beams, key=score)
