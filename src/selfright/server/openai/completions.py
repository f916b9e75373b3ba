"""/v1/completions."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from selfright.frontend.requests.request import Request
from selfright.outputs import PromptLogprobs
from selfright.protocol.errors import RequestError
from selfright.sampling_params import MOST_ENTRIES, RequestOutputKind, SamplingParams
from selfright.server.bodies import CompletionRequest
from selfright.server.generation import Delta, Generation
from selfright.server.http.replies import EventStream, collect
from selfright.server.openai.chunks import ReplyWriter, reply_header
from selfright.server.openai.logprobs import CompletionLogprobs, TokenNames, prompt_logprobs
from selfright.server.prompts import read_prompts
from selfright.server.routing import Call
from selfright.server.service import Service, check_count, new_id
from selfright.text.infilling import Infilling

_MOST_ENTRIES_IN_ALL = 2**21  # of one list: the worker gets a copy of it with each prompt


async def complete(call: Call, body: CompletionRequest) -> Response:
    service = call.service
    reply_id = new_id("cmpl-", body.request_id)
    header = reply_header(reply_id, "text_completion", service.model_name(body.model))
    requests = await service.in_thread(prepare_completions, service, body, reply_id)
    generation = Generation(service, requests)
    writer = ReplyWriter(service, header, generation.usage, body.stream_options)
    choices = _Choices(service, body, generation)

    async def stream() -> AsyncGenerator[bytes, None]:
        async for delta in generation:
            yield writer.chunk(await choices.format(delta))
        yield writer.ending()

    if body.stream:
        return EventStream(stream(), generation.abort)
    try:
        formatted = (await choices.format(delta) async for delta in generation)
        return writer.whole(await collect(formatted, service.options.max_reply_bytes))
    finally:
        generation.abort()


def prepare_completions(service: Service, body: CompletionRequest, reply_id: str) -> list[Request]:
    """One request for each prompt. It blocks, so it belongs in a thread."""
    options = service.options
    sampling = body.sampling() | {"logprobs": body.logprobs}
    if _only_echoes(body):
        sampling["max_tokens"] = 1  # the prompt's logprobs come with a first token, which we drop
    if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
        sampling["prompt_logprobs"] = body.logprobs
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    params = service.sampling_params(**sampling, output_kind=kind)
    prompts = read_prompts(body.prompt, "prompt", options.max_prompts)
    check_count(
        "n", len(prompts) * params.n, options.max_choices, "--max-choices", "choices in all"
    )
    if body.suffix:
        _fill_in_the_middle(service, body, prompts, params)
    _check_lists(params, len(prompts))
    return service.prepare(
        prompts,
        params,
        reply_id,
        body,
        add_special_tokens=body.add_special_tokens is not False,
    )


def _fill_in_the_middle(
    service: Service, body: CompletionRequest, prompts: list[dict[str, Any]], params: SamplingParams
) -> None:
    infilling, suffix = Infilling.of(service.tokenizer), body.suffix or ""
    if body.echo or body.truncate_prompt_tokens is not None or "prompt" not in prompts[0]:
        raise RequestError(
            "suffix needs a prompt that is text, and neither echo nor truncate_prompt_tokens.",
            "suffix",
        )
    size, limit = len(suffix) * len(prompts), service.options.max_body_bytes
    check_count("suffix", size, limit, "--max-body-bytes", "characters over all the prompts")
    for prompt in prompts:
        prompt["prompt"] = infilling.prompt(prompt["prompt"], suffix)
    if not params.ignore_eos:
        params.stop_token_ids = [*(params.stop_token_ids or ()), *infilling.end_tokens]


def _check_lists(params: SamplingParams, prompts: int) -> None:
    sizes = {name: len(getattr(params, name) or ()) for name in MOST_ENTRIES}
    sizes["bad_words"] = sum(map(len, params.bad_words or ()))  # a character may take a token
    for name, size in sizes.items():
        if size * prompts > _MOST_ENTRIES_IN_ALL:
            raise RequestError(
                f"{name} has the size {size}, for each of {prompts} prompts; the limit is "
                f"{_MOST_ENTRIES_IN_ALL} in all. Send fewer prompts at a time.",
                name,
            )


def _only_echoes(body: CompletionRequest) -> bool:
    return bool(body.echo) and body.max_tokens == 0


class _Choices:
    """Deltas as OpenAI's choices."""

    def __init__(self, service: Service, body: CompletionRequest, generation: Generation) -> None:
        self._service = service
        self._body = body
        self._generation = generation
        self._names = TokenNames(service.engine.tokenizer, body.return_tokens_as_token_ids)
        self._begun: dict[int, CompletionLogprobs] = {}

    async def format(self, delta: Delta) -> dict[str, Any]:
        generation = self._generation
        if _only_echoes(self._body):
            generation.usage.completion_tokens -= len(delta.token_ids)
            delta = Delta(delta.prompt, delta.index, finish_reason="length")
        index = delta.prompt * generation.params.n + delta.index
        with_prompt = index not in self._begun and delta.prompt in generation.prompt_logprobs
        if with_prompt or len(delta.logprobs) > 64:  # too long for the event loop
            return await self._service.in_thread(self._format, index, delta)
        return self._format(index, delta)

    def _format(self, index: int, choice: Delta) -> dict[str, Any]:
        body, request = self._body, self._generation.requests[choice.prompt]
        of_prompt = self._generation.prompt_logprobs.get(choice.prompt)
        text, tokens = choice.content, choice.token_ids
        rankings: PromptLogprobs = list(choice.logprobs)
        extra: dict[str, Any] = {"token_ids": choice.token_ids} if body.return_token_ids else {}
        if index not in self._begun:
            self._begun[index] = CompletionLogprobs(self._names)
            if body.echo:
                text = self._prompt_text(request) + text
                tokens = request.prompt_token_ids + tokens
                rankings = (of_prompt or []) + rankings
            if body.return_token_ids:
                extra["prompt_token_ids"] = request.prompt_token_ids
            if body.prompt_logprobs is not None:
                extra["prompt_logprobs"] = prompt_logprobs(of_prompt)
        logprobs = self._begun.pop(index) if choice.finish_reason else self._begun[index]
        return {
            "index": index,
            "text": text,
            "logprobs": None if body.logprobs is None else logprobs.next(tokens, rankings),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            **extra,
        }

    def _prompt_text(self, request: Request) -> str:
        if request.prompt is not None and request.params.truncate_prompt_tokens is None:
            return request.prompt
        tokenizer = self._service.engine.tokenizer
        return tokenizer.decode(request.prompt_token_ids) if tokenizer else ""
