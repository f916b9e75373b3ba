"""`use_beam_search`: a request's choices are its n best beams, which arrive together at the end."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from selfright.api.beam_search import BeamSearch, check_width
from selfright.frontend.requests.request import Request, Series
from selfright.outputs import BeamSearchSequence, CompletionOutput, Logprob, RequestOutput
from selfright.protocol.errors import RequestError
from selfright.sampling_params import BeamSearchParams, SamplingParams
from selfright.server.bodies import GenerationBody
from selfright.server.service import Service
from selfright.text.detokenizer import Detokenizer
from selfright.text.stop_strings import StopStrings

if TYPE_CHECKING:
    from selfright.frontend.stream import OutputStream

# Beams are ranked by the model's own logprobs, and end only at its end token.
_NOT_FOR_BEAMS = (
    *("stop", "stop_token_ids", "min_tokens", "logit_bias", "bad_words", "logprob_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_detection"),
)


def beam_params(service: Service, body: GenerationBody, params: SamplingParams) -> BeamSearchParams:
    asked = [name for name in _NOT_FOR_BEAMS if getattr(body, name)]
    asked += ["repetition_penalty"] * (body.repetition_penalty not in (None, 1))
    asked += [
        name
        for name in ("prompt_logprobs", "thinking_token_budget", "structured_outputs")
        if getattr(params, name) is not None
    ]
    if asked:
        raise RequestError(f"use_beam_search cannot be combined with {asked[0]}.", asked[0])
    check_width("n", params.n, service.engine.config.max_logprobs)
    return BeamSearchParams(
        beam_width=params.n,
        max_tokens=params.max_tokens or service.engine.max_model_len,
        ignore_eos=params.ignore_eos,
        length_penalty=1.0 if body.length_penalty is None else body.length_penalty,
        include_stop_str_in_output=params.include_stop_str_in_output,
        allowed_token_ids=params.allowed_token_ids,
    )


class BeamOutputs:
    """Reads as an OutputStream does, with one output for each prompt."""

    def __init__(
        self, service: Service, prompts: Sequence[Request], params: BeamSearchParams
    ) -> None:
        self._service = service
        self._series = Series()
        self._end = weakref.finalize(self, service.engine.supervisor.end_series, self._series)
        self._searches = dict(enumerate(BeamSearch(prompt, params) for prompt in prompts))
        self._start(self._next_requests())  # so that a full queue is a status, even for a stream

    def abort(self) -> None:
        self._step.abort()
        self._end()

    async def let_others_run(self) -> None:
        await self._step.let_others_run()

    async def __aiter__(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        while True:
            async for _ in self._step:
                pass
            for index, requests in self._running.items():
                search = self._searches[index]
                search.extend(requests)
                if not search.beams:
                    yield index, await self._service.in_thread(_output, self._searches.pop(index))
                await self.let_others_run()
            if not self._searches:
                self._end()
                return
            self._start(await self._service.in_thread(self._next_requests))

    def _next_requests(self) -> dict[int, list[Request]]:
        return {index: search.next_requests() for index, search in self._searches.items()}

    def _start(self, running: dict[int, list[Request]]) -> None:
        self._running = running
        requests = [request for requests in running.values() for request in requests]
        self._step: OutputStream = self._service.submit(requests, self._series)


def _output(search: BeamSearch) -> RequestOutput:
    prompt, top = search.prompt, search.prompt.sampling.logprobs

    def text(beam: BeamSearchSequence) -> str:
        if prompt.tokenizer is None:
            return ""
        detokenizer = Detokenizer(prompt.tokenizer, prompt.params, StopStrings(()))
        return "".join([*map(detokenizer.add, beam.tokens), detokenizer.finish()])

    def listed(token: int, ranking: dict[int, Logprob]) -> dict[int, Logprob]:
        likeliest = sorted(ranking, key=lambda other: -ranking[other].logprob)[:top]
        return {each: ranking[each] for each in (token, *likeliest)}

    choices = [
        CompletionOutput(
            index,
            text(beam),
            beam.tokens,
            beam.cum_logprob,
            None if top is None else list(map(listed, beam.tokens, beam.logprobs)),
            beam.finish_reason,
        )
        for index, beam in enumerate(search.ended)
    ]
    return RequestOutput(
        prompt.request_id, prompt.prompt, prompt.prompt_token_ids, None, choices, True, None, 0
    )
