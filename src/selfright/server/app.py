"""The routes, put together."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from selfright.server import (
    administration,
    inference,
    invocations,
    openapi,
    operations,
    pooling,
    scoring,
    tokens,
)
from selfright.server.anthropic import routes as anthropic
from selfright.server.failures import HttpError, openai_envelope
from selfright.server.openai import routes as openai
from selfright.server.page import routes as page
from selfright.server.replies import json_reply
from selfright.server.responses import routes as responses
from selfright.server.routing import EndpointApp
from selfright.server.service import Service

_MODULES = (
    *(openai, responses, anthropic, tokens, inference, pooling, scoring, invocations),
    *(operations, administration),
)
_API = [endpoint for module in _MODULES for endpoint in module.ROUTES]
ROUTES = [*_API, *openapi.routes_describing(_API), *page.ROUTES]


def build_app(service: Service) -> ASGIApp:
    options = service.options
    routes = [Route(e.path, EndpointApp(service, e), methods=[e.method]) for e in ROUTES]
    app = CORSMiddleware(
        Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route}),
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )
    root_path = "/".join(["", *filter(None, options.root_path.split("/"))])

    async def under_root_path(scope: Scope, receive: Receive, send: Send) -> None:
        # Proxies differ on whether they strip the prefix. The router takes paths either way.
        scope["root_path"] = root_path
        await app(scope, receive, send)

    return under_root_path


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    refusal = HttpError(
        error.status_code, f"There is no route {request.method} {path}; /docs lists the routes."
    )
    envelope = anthropic.envelope if "/v1/messages" in path else openai_envelope
    return json_reply(envelope(refusal), refusal.status, error.headers)
