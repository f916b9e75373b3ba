"""/v1/messages, and its error envelope."""

from __future__ import annotations

from starlette.responses import Response

from selfright.server.anthropic.bodies import MessagesRequest
from selfright.server.anthropic.reply import MessageReply
from selfright.server.anthropic.request import to_chat_request
from selfright.server.bodies import ChatCompletionRequest, Object
from selfright.server.generation import chat_token_ids, start_chat
from selfright.server.http.failures import HttpError
from selfright.server.http.replies import EventStream, event, json_reply
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service, check_count, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def envelope(error: HttpError) -> Object:
    # Agents look for Anthropic's own words before they shorten their history.
    message = error.message.replace("The prompt is too long. ", "prompt is too long: ", 1)
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


async def create(call: Call, body: MessagesRequest) -> Response:
    model = call.service.model_name(body.model)
    chat, reply_id = await _chat_request(call.service, body), new_id("msg_")
    generation = await start_chat(call.service, chat, reply_id, prompts_only=body.max_tokens == 0)
    reply = MessageReply(generation, reply_id, model, call.service.engine.max_model_len)
    if body.stream:
        return EventStream(
            reply.stream(), generation.abort, lambda error: event(envelope(error), "error")
        )
    return json_reply(await reply.whole())


async def count_tokens(call: Call, body: MessagesRequest) -> Response:
    call.service.model_name(body.model)
    tokens = await chat_token_ids(call.service, await _chat_request(call.service, body))
    return json_reply({"input_tokens": len(tokens)})


async def _chat_request(service: Service, body: MessagesRequest) -> ChatCompletionRequest:
    check_count("tools", len(body.tools or ()), service.options.max_tools, "--max-tools", "tools")
    defaults = service.options.default_chat_template_kwargs
    return await service.in_thread(to_chat_request, body, defaults)


ROUTES = [
    Endpoint("POST", path, handler, summary, (MessagesRequest,), envelope)
    for path, handler, summary in (
        ("/v1/messages", create, "Anthropic's Messages API"),
        ("/v1/messages/count_tokens", count_tokens, "Count the tokens in a message's prompt"),
    )
]
