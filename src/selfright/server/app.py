"""The routes, put together."""

from __future__ import annotations

import uuid
from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from selfright.server import invocations
from selfright.server.anthropic import routes as anthropic
from selfright.server.batches import batch_routes, file_routes
from selfright.server.batches.runner import Runner
from selfright.server.http.access import BrowserGuard
from selfright.server.http.failures import HttpError, openai_envelope
from selfright.server.http.replies import json_reply
from selfright.server.models.interface import Models
from selfright.server.openai import routes as openai
from selfright.server.operations import administration, monitoring, openapi
from selfright.server.page import routes as page
from selfright.server.pooling import cohere, embeddings, scoring
from selfright.server.responses import routes as responses
from selfright.server.routing import EndpointApp
from selfright.server.tokens import inference, tokenizing

_MODULES = (
    *(openai, responses, anthropic, tokenizing, inference, embeddings, cohere, scoring),
    invocations,
    *(file_routes, batch_routes, monitoring, administration),
)
_API = [endpoint for module in _MODULES for endpoint in module.ROUTES]
ROUTES = [*_API, *openapi.routes_describing(_API), *page.ROUTES]


def build_app(models: Models, on_loopback: bool, batches: Runner | None) -> ASGIApp:
    options = models.options
    routes = [Route(e.path, EndpointApp(models, e), methods=[e.method]) for e in ROUTES]
    guard = BrowserGuard(options, on_loopback)
    router = Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route})
    router.state.batches = batches
    app = guard.with_cors(router)
    root_path = "/".join(["", *filter(None, options.root_path.split("/"))])

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        # Proxies differ on whether they strip the prefix. The router takes paths either way.
        scope["root_path"] = root_path
        headers = Headers(scope=scope)
        if options.enable_request_id_headers:
            send = _with_request_id(send, headers.get("x-request-id") or uuid.uuid4().hex)
        refusal = guard.refusal(headers)
        await (_reply(refusal, scope["path"]) if refusal else app)(scope, receive, send)

    return guarded


def _with_request_id(send: Send, request_id: str) -> Send:
    async def stamped(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-request-id"] = request_id
        await send(message)

    return stamped


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    refusal = HttpError(
        error.status_code, f"There is no route {request.method} {path}; /docs lists the routes."
    )
    return _reply(refusal, path, error.headers)


def _reply(refusal: HttpError, path: str, headers: Mapping[str, str] | None = None) -> Response:
    envelope = anthropic.envelope if "/v1/messages" in path else openai_envelope
    return json_reply(envelope(refusal), refusal.status, headers)
