"""Token ids in and token ids out. What a /render route returns is a body for this one."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any, ClassVar

from starlette.responses import Response

from selfright.frontend.requests.request import Request
from selfright.protocol.errors import RequestError
from selfright.sampling_params import RequestOutputKind
from selfright.server import bodies
from selfright.server.generation import Delta, Generation, prepare_chat
from selfright.server.http.fields import Body
from selfright.server.http.replies import EventStream, encoded, json_reply
from selfright.server.openai.chunks import ReplyWriter
from selfright.server.openai.completions import prepare_completions
from selfright.server.openai.logprobs import TokenNames, chat_logprobs, prompt_logprobs
from selfright.server.routing import Call, Endpoint
from selfright.server.service import new_id, prompt_field


class GenerateSampling(bodies.SamplingBody, kw_only=True):
    max_tokens: int | None = 16  # null runs to the end of the context
    logprobs: int | None = None


class GenerateRequest(Body, kw_only=True):
    token_ids: list[int]
    sampling_params: GenerateSampling
    model: str | None = None
    return_token_ids: bool | None = None  # the prompt's
    stream: bool | None = None
    stream_options: bodies.StreamOptions | None = None
    request_id: bodies.RequestId | None = None
    cache_salt: bodies.CacheSalt | None = None
    priority: bodies.Priority | None = None

    REFUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("features", "content_parts", "return_prompt_features", "encode_media_fragment"),
            "send images to /v1/chat/completions",
        ),
        **dict.fromkeys(
            ("output_mode", "parse_context", "reasoning_ended", "reasoning_parser_kwargs"),
            "this route gives ids, and /v1/chat/completions gives text, reasoning and calls",
        ),
        **{
            name: bodies.GenerationBody.REFUSED[name]
            for name in (
                "kv_transfer_params",
                "ec_transfer_params",
                "mm_processor_kwargs",
                "media_io_kwargs",
            )
        },
    }


async def _generate(call: Call, body: GenerateRequest) -> Response:
    service = call.service
    header = {"request_id": new_id("", body.request_id), "model": service.model_name(body.model)}

    def prepare() -> Request:
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        given = body.sampling_params
        params = service.sampling_params(
            **given.sampling(), logprobs=given.logprobs, output_kind=kind
        )
        prompt = {"prompt_token_ids": body.token_ids}
        with prompt_field("token_ids"):
            return service.prepare([prompt], params, header["request_id"], body)[0]

    generation = Generation(service, [await service.in_thread(prepare)])
    writer = ReplyWriter(service, header, generation, body.stream_options)
    names, count = TokenNames(service.engine.tokenizer), generation.params.logprobs
    if generation.params.logprob_token_ids:
        count = -1

    def listed(choice: Delta) -> dict[str, Any]:
        logprobs = None
        if count is not None:
            logprobs = chat_logprobs(names, choice.token_ids, choice.logprobs, count)
        return {
            "index": choice.index,
            "token_ids": choice.token_ids,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }

    def about_prompt() -> dict[str, Any]:
        return {
            "prompt_logprobs": prompt_logprobs(generation.prompt_logprobs.get(0)),
            "prompt_token_ids": generation.requests[0].prompt_token_ids
            if body.return_token_ids
            else None,
        }

    async def stream() -> AsyncGenerator[bytes, None]:
        about = None
        async for delta in generation:
            about = about_prompt() if about is None else dict.fromkeys(about)  # with the first only
            yield writer.chunk(listed(delta), **about)
        yield writer.ending()

    if body.stream:
        return EventStream(stream(), generation.abort)
    choices = (
        await service.in_thread(listed, choice) if len(choice.logprobs) > 64 else listed(choice)
        async for choice in generation
    )
    return await writer.whole(choices, about_prompt)


async def _render_completions(call: Call, body: bodies.CompletionRequest) -> Response:
    call.service.model_name(body.model)

    def render() -> Response:
        requests = prepare_completions(call.service, body, new_id("cmpl-", body.request_id))
        return json_reply([encoded(_as_generate_body(request, body)) for request in requests])

    return await call.service.in_thread(render)


async def _render_chat(call: Call, body: bodies.ChatCompletionRequest) -> Response:
    call.service.model_name(body.model)

    def render() -> Response:
        request, _ = prepare_chat(call.service, body, new_id("chatcmpl-", body.request_id))
        if request.images:
            raise RequestError("A prompt with images cannot be given as token ids.", "messages")
        return json_reply(_as_generate_body(request, body))

    return await call.service.in_thread(render)


def _as_generate_body(request: Request, body: bodies.GenerationBody) -> dict[str, Any]:
    if body.use_beam_search:
        raise RequestError("use_beam_search has no place in a rendered request.", "use_beam_search")
    if request.encoder_input:
        raise RequestError("An encoder-decoder model's prompt cannot be rendered.", "model")
    params = request.params
    sampling = {name: getattr(params, name) for name in GenerateSampling.__struct_fields__}
    if wanted := params.structured_outputs:
        # A chat's grammar is a subclass of str, which the encoder does not take.
        grammar = wanted.grammar and str(wanted.grammar)
        sampling["structured_outputs"] = asdict(wanted) | {"grammar": grammar}
    return {
        "request_id": request.request_id,
        "token_ids": request.prompt_token_ids,
        "sampling_params": sampling,
        "model": body.model,
        "stream": bool(body.stream),
        "stream_options": body.stream_options,
        "cache_salt": body.cache_salt,
        "priority": body.priority or 0,
    }


_RENDERS = "The request, checked and tokenized but not run"
_CHAT, _TEXT = (bodies.ChatCompletionRequest,), (bodies.CompletionRequest,)
ROUTES = [
    Endpoint("POST", "/inference/v1/generate", _generate, "Ids from ids", (GenerateRequest,)),
    Endpoint("POST", "/v1/completions/render", _render_completions, _RENDERS, _TEXT),
    Endpoint("POST", "/completions/render", _render_completions, _RENDERS, _TEXT),
    Endpoint("POST", "/v1/chat/completions/render", _render_chat, _RENDERS, _CHAT),
    Endpoint("POST", "/chat/completions/render", _render_chat, _RENDERS, _CHAT),
]
