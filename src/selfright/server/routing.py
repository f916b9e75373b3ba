"""What every route shares: the key, the body and its limits, disconnects, the error envelope."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from selfright.sampling_params import MOST_ENTRIES
from selfright.server.http.access import Keys, caller
from selfright.server.http.failures import HttpError, openai_envelope
from selfright.server.http.fields import to_body
from selfright.server.http.json_body import parse_json
from selfright.server.http.replies import json_reply
from selfright.server.service import Service, large_request
from selfright.system.deadlines import awake_waits

# Bodies up to this size are parsed on the event loop, and are let in even while large ones have
# used up the bytes in flight: the queue's limit is what bounds them.
_SMALL_BODY = 64 * 1024


@dataclass(frozen=True)
class Call:
    service: Service
    http: Request  # for the headers, the path and the query; its body has been read, as a rule


@dataclass(frozen=True)
class Endpoint:
    """A route. `handler` takes a Call, and then the body if `bodies` lists the forms of one.

    A handler refuses by raising. It is cancelled if its client disconnects.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Response]]
    summary: str
    bodies: tuple[type[msgspec.Struct], ...] = ()
    envelope: Callable[[HttpError], dict[str, Any]] = openai_envelope
    public: bool = False  # needs no key
    needs_model: bool = True  # waits while the model is first being loaded
    reads_own_body: bool = False  # with `body_chunks`, and under limits of its own
    # Narrows `bodies`, given the body's fields, where those alone do not tell the forms apart.
    choose: Callable[[Service, Container[str]], Sequence[type[msgspec.Struct]]] | None = None


class _Disconnected(Exception):
    pass


class EndpointApp:
    """An Endpoint as an ASGI application."""

    def __init__(self, service: Service, endpoint: Endpoint) -> None:
        self._service = service
        self._endpoint = endpoint
        self._keys = Keys([] if endpoint.public else service.options.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        upload = _Upload(self._service)
        try:
            caller.set(self._keys.identify(request.headers))
            if self._endpoint.reads_own_body:
                return await self._answer(request, upload, send)
            if not self._endpoint.public:  # a body that came with no key is not worth holding
                await upload.read(request)
        except HttpError as error:
            upload.release()
            await self._refusal(error)(scope, receive, send)
        except _Disconnected:
            upload.release()
        else:
            answer = asyncio.create_task(self._answer(request, upload, send))
            ended = asyncio.create_task(_exchange_ends(receive))
            try:
                await asyncio.wait((answer, ended), return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
                ended.cancel()
                upload.release()
            if answer.done():
                answer.result()

    async def _answer(self, request: Request, upload: _Upload, send: Send) -> None:
        endpoint, service = self._endpoint, self._service
        large_request.set(upload.size > _SMALL_BODY)
        try:
            if endpoint.needs_model:
                await service.wait_loaded()
            arguments: list[Any] = [Call(service, request)]
            if endpoint.bodies and large_request.get():
                arguments.append(await service.in_thread(self._parse, upload))
            elif endpoint.bodies:
                arguments.append(self._parse(upload))
            if getattr(arguments[-1], "request_id", "") is None:
                arguments[-1].request_id = request.headers.get("x-request-id", "")[:256] or None
            response = await endpoint.handler(*arguments)
        except _Disconnected:
            return
        except Exception as error:
            response = self._refusal(HttpError.of(error))
        await response(request.scope, request.receive, send)

    def _parse(self, upload: _Upload) -> Any:
        options = self._service.options
        limits = (options.max_json_depth, options.max_json_items, MOST_ENTRIES)
        parsed = parse_json(upload.take(), *limits)
        choose = self._endpoint.choose
        if choose is None or not isinstance(parsed, dict):
            return to_body(parsed, self._endpoint.bodies)
        return to_body(parsed, choose(self._service, parsed))

    def _refusal(self, error: HttpError) -> Response:
        return json_reply(self._endpoint.envelope(error), error.status, error.headers)


async def _exchange_ends(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def body_chunks(service: Service, request: Request) -> AsyncIterator[bytes]:
    more = True
    while more:
        message = await _receive(request, service.options.client_timeout)
        if message["type"] == "http.disconnect":
            raise _Disconnected
        more = message.get("more_body", False)
        yield message.get("body", b"")


async def _receive(request: Request, limit: float) -> Message:
    for seconds in awake_waits(limit):
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(request.receive(), seconds)
    raise HttpError(408, f"The body stalled for {limit:g} s (--client-timeout).")


class _Upload:
    """A body. Its bytes count as in flight until the reply ends: what they became is still held."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._chunks: list[bytes] = []
        self.size = 0

    async def read(self, request: Request) -> None:
        service, options = self._service, self._service.options
        self._check_size(int(request.headers.get("content-length", 0)))
        async for chunk in body_chunks(service, request):
            self._chunks.append(chunk)
            self.size += len(chunk)
            service.bytes_in_flight += len(chunk)
            self._check_size(self.size)
            crowded = service.bytes_in_flight > max(options.max_bytes_in_flight, self.size)
            if crowded and self.size > _SMALL_BODY:
                raise HttpError(
                    503,
                    f"The server already holds {options.max_bytes_in_flight} bytes of requests "
                    "(--max-bytes-in-flight). Try again shortly.",
                )

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)

    def release(self) -> None:
        self._service.bytes_in_flight -= self.size

    def _check_size(self, size: int) -> None:
        limit = self._service.options.max_body_bytes
        if size > limit:
            raise HttpError(
                413,
                f"The body has at least {size} bytes; the limit is {limit} (--max-body-bytes).",
                code="request_too_large",
            )
