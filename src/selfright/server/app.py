"""The routes, put together."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING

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
from selfright.server.http.record import begin_record, note_error
from selfright.server.http.replies import json_reply
from selfright.server.models.interface import Models
from selfright.server.openai import audio
from selfright.server.openai import routes as openai
from selfright.server.operations import administration, monitoring, openapi, training
from selfright.server.page import routes as page
from selfright.server.pooling import cohere, embeddings, scoring
from selfright.server.responses import routes as responses
from selfright.server.routing import EndpointApp
from selfright.server.tokens import inference, tokenizing

if TYPE_CHECKING:
    from selfright.server.traces import Tracer

_MODULES = (
    *(openai, responses, anthropic, tokenizing, inference, embeddings, cohere, scoring),
    *(audio, invocations),
    *(file_routes, batch_routes, monitoring, administration, training),
)
_API = [endpoint for module in _MODULES for endpoint in module.ROUTES]
ROUTES = [*_API, *openapi.routes_describing(_API), *page.ROUTES]


def build_app(
    models: Models, on_loopback: bool, batches: Runner | None, tracer: Tracer | None
) -> ASGIApp:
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
        record = begin_record(headers.get("x-request-id"), is_traced=tracer is not None)

        def recorded(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                if options.enable_request_id_headers:
                    MutableHeaders(scope=message)["x-request-id"] = record.id
            return send(message)

        refusal = guard.refusal(headers)
        try:
            await (_reply(refusal, scope["path"]) if refusal else app)(scope, receive, recorded)
        finally:
            if tracer and record.route not in (None, page.STATUS_PATH):
                tracer.report(record, scope["method"], headers)

    return guarded


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    refusal = HttpError(
        error.status_code, f"There is no route {request.method} {path}; /docs lists the routes."
    )
    return _reply(refusal, path, error.headers)


def _reply(refusal: HttpError, path: str, headers: Mapping[str, str] | None = None) -> Response:
    envelope = anthropic.envelope if "/v1/messages" in path else openai_envelope
    return json_reply(envelope(note_error(refusal)), refusal.status, headers)
