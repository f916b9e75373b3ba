"""Text to token ids and back, for clients that have no tokenizer of their own."""

from __future__ import annotations

from typing import Any, ClassVar

from msgspec.structs import asdict
from starlette.responses import Response

from selfright.sampling_params import check_token_ids
from selfright.server.bodies import ChatCompletionRequest, Effort, GenerationBody, Message, Tool
from selfright.server.generation import chat_token_ids
from selfright.server.http.failures import HttpError
from selfright.server.http.fields import Body
from selfright.server.http.replies import json_reply
from selfright.server.routing import Call, Endpoint
from selfright.server.service import check_count


class TokenizeTextRequest(Body, kw_only=True):
    prompt: str
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeChatRequest(Body, kw_only=True):
    messages: list[Message]
    model: str | None = None
    tools: list[Tool] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    documents: list[str | dict[str, Any]] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    REFUSED: ClassVar[dict[str, str]] = {
        "media_io_kwargs": GenerationBody.REFUSED["media_io_kwargs"]
    }


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[int]
    model: str | None = None


async def _tokenize(call: Call, body: TokenizeTextRequest | TokenizeChatRequest) -> Response:
    service = call.service
    service.model_name(body.model)
    if isinstance(body, TokenizeTextRequest):
        with_special = body.add_special_tokens is not False
        ids = await service.in_thread(service.tokenize, body.prompt, with_special, "prompt")
    else:
        shared = {
            name: value for name, value in asdict(body).items() if name != "return_token_strs"
        }
        ids = await chat_token_ids(service, ChatCompletionRequest(**shared))
    names = None
    if body.return_token_strs:
        names = await service.in_thread(service.tokenizer.convert_ids_to_tokens, ids)
    context = service.engine.max_model_len
    return json_reply(
        {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}
    )


async def _detokenize(call: Call, body: DetokenizeRequest) -> Response:
    service = call.service
    service.model_name(body.model)
    limit = service.options.max_tokenize_tokens
    check_count("tokens", len(body.tokens), limit, "--max-tokenize-tokens", "tokens")

    def decode() -> str:
        check_token_ids("tokens", body.tokens, service.tokenizer.vocab_limit)
        return str(service.tokenizer.decode(body.tokens))

    return json_reply({"prompt": await service.in_thread(decode)})


async def _tokenizer_info(call: Call) -> Response:
    if not call.service.options.enable_tokenizer_info_endpoint:
        raise HttpError(404, "/tokenizer_info needs --enable-tokenizer-info-endpoint.")
    return json_reply(call.service.tokenizer.info())


_TOKENIZE = (TokenizeChatRequest, TokenizeTextRequest)
ROUTES = [
    Endpoint("POST", "/tokenize", _tokenize, "The ids of a text or a conversation", _TOKENIZE),
    Endpoint("POST", "/detokenize", _detokenize, "The text of some ids", (DetokenizeRequest,)),
    Endpoint("GET", "/tokenizer_info", _tokenizer_info, "Special tokens and the chat template"),
]
