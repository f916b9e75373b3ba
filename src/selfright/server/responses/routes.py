"""/v1/responses: create, fetch, cancel and delete."""

from __future__ import annotations

import asyncio

import msgspec
from starlette.responses import Response

from selfright.protocol.errors import RequestError
from selfright.server.bodies import ChatCompletionRequest
from selfright.server.generation import start_chat
from selfright.server.http.access import caller
from selfright.server.http.failures import HttpError
from selfright.server.http.replies import EventStream, json_reply
from selfright.server.openai.logprobs import TokenNames
from selfright.server.responses.bodies import Item, ResponsesRequest
from selfright.server.responses.raw_messages import RawMessages
from selfright.server.responses.reply import ResponseReply, new_response, response_id_of
from selfright.server.responses.request import input_items, is_reference, to_chat_request
from selfright.server.responses.run import Run
from selfright.server.responses.store import ResponseStore, Stored
from selfright.server.responses.tools import ToolSet
from selfright.server.routing import Call, Endpoint
from selfright.server.service import check_count, new_id
from selfright.server.single_reply import required


class _Output(msgspec.Struct):
    output: list[Item]


async def create(call: Call, body: ResponsesRequest) -> Response:
    service, store = call.service, _store(call)
    model = service.model_name(body.model)
    if body.background and body.store is False:
        raise RequestError("A background response must be stored: leave store true.", "store")
    items = input_items(body)
    check_count("input", len(items), service.options.max_messages, "--max-messages", "items")
    previous = None
    if body.previous_response_id is not None:
        previous = _ended(store, body.previous_response_id, "previous_response_id")
    referred = {
        index: _ended(store, response_id_of(required(item.id, f"input[{index}].id")), "input")
        for index, item in enumerate(items)
        if is_reference(item)
    }
    limit = service.options.max_body_bytes
    chat, tools, stored = await service.in_thread(_prepare, body, previous, referred, limit)
    stored.owner, response_id = caller.get(), new_id("resp_")
    try:
        generation = await start_chat(service, chat, response_id)
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise
    response = new_response(body, tools, response_id, model, generation)
    tokenizer, [request] = service.tokenizer, generation.requests
    raw = RawMessages(tokenizer, request) if body.enable_response_messages else None
    reply = ResponseReply(response, generation, tools, TokenNames(tokenizer), raw)
    run = Run(reply, generation, store, stored if body.store is not False else None)
    if body.background:
        room = service.engine.max_model_len - generation.usage.prompt_tokens
        run.detach(bool(body.stream), min(body.max_output_tokens or 0, room))
        assert stored.task is not None
        call.continue_in(stored.task)
        if stored.events is None:
            return _json(stored)
        return EventStream(store.follow(response_id, stored.events, 0), lambda: None)
    if body.stream:
        return EventStream(run.stream(), generation.abort)
    await run.complete()
    return json_reply(reply.response)


async def retrieve(call: Call) -> Response:
    stored, query = _named(call), call.http.query_params
    if query.get("stream", "").lower() != "true":
        return _json(stored)
    if stored.events is None:
        raise RequestError(
            "Only a response made with background and stream can be streamed again.", "stream"
        )
    after = query.get("starting_after", "-1")
    if after != "-1" and not (after.isascii() and after.isdecimal() and len(after) < 19):
        raise RequestError("starting_after must be an event's sequence_number.", "starting_after")
    response_id, start = call.http.path_params["response_id"], int(after) + 1
    stored.events.check_kept(start)
    return EventStream(_store(call).follow(response_id, stored.events, start), lambda: None)


async def cancel(call: Call) -> Response:
    stored = _named(call)
    if not stored.background:
        raise RequestError("Only a background response can be cancelled; to end another, hang up.")
    await _stop(stored)
    return _json(_named(call))


async def delete(call: Call) -> Response:
    await _stop(_named(call))
    response_id = call.http.path_params["response_id"]
    _store(call).delete(response_id)
    return json_reply({"id": response_id, "object": "response", "deleted": True})


def _prepare(
    body: ResponsesRequest, previous: Stored | None, referred: dict[int, Stored], limit: int
) -> tuple[ChatCompletionRequest, ToolSet, Stored]:
    earlier: list[Item] = []
    if previous is not None:
        earlier = msgspec.json.decode(previous.inputs, type=list[Item]) + _output(previous)
    items, fetched = list(input_items(body)), 0
    for index, stored in referred.items():
        fetched += len(stored.response)  # a short reference may stand for a long item
        check_count("input", fetched, limit, "--max-body-bytes", "bytes by reference")
        found = (item for item in _output(stored) if item.id == items[index].id)
        if (item := next(found, None)) is None:
            raise HttpError(404, f"input[{index}].id names no stored item.", f"input[{index}].id")
        items[index] = item
    tools = ToolSet(body)
    chat = to_chat_request(body, earlier, items, tools)
    inputs = earlier + items if body.store is not False else []
    return chat, tools, Stored(msgspec.json.encode(inputs))


def _output(stored: Stored) -> list[Item]:
    return msgspec.json.decode(stored.response, type=_Output).output


def _store(call: Call) -> ResponseStore:
    state = call.http.app.state
    if not hasattr(state, "responses"):
        state.responses = ResponseStore(call.options.max_response_store_bytes)
    store: ResponseStore = state.responses
    return store


def _named(call: Call) -> Stored:
    return _store(call).get(call.http.path_params["response_id"])


def _ended(store: ResponseStore, response_id: str, param: str) -> Stored:
    stored = store.get(response_id, param)
    if not stored.response:
        raise RequestError(f"{param} names a response that is still running.", param)
    return stored


async def _stop(stored: Stored) -> None:
    if task := stored.task:
        task.cancel()
        await asyncio.wait([task])


def _json(stored: Stored) -> Response:
    return json_reply(msgspec.Raw(stored.json()))


_ONE = "/v1/responses/{response_id}"
ROUTES = [
    Endpoint("POST", "/v1/responses", create, "OpenAI's Responses API", (ResponsesRequest,)),
    Endpoint(
        "GET", _ONE, retrieve, "Fetch a stored response, or resume its stream", needs_model=False
    ),
    Endpoint("DELETE", _ONE, delete, "Forget a stored response", needs_model=False),
    Endpoint("POST", f"{_ONE}/cancel", cancel, "Stop a background response", needs_model=False),
]
