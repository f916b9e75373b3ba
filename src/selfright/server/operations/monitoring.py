"""Routes for orchestrators, load balancers and dashboards."""

from __future__ import annotations

from starlette.responses import Response

from selfright import __version__
from selfright.frontend.metrics import Metrics
from selfright.protocol.errors import UnavailableError
from selfright.server.http.replies import json_reply
from selfright.server.routing import Call, Endpoint


async def _health(call: Call) -> Response:
    if not call.models.started:
        raise UnavailableError("The model is still loading.")
    if not call.models.healthy:
        raise UnavailableError("The engine has stopped. The server's log says why.")
    return Response()


async def _ready(call: Call) -> Response:
    response = await _health(call)
    if not call.models.ready:
        raise UnavailableError("The engine is replacing its worker, paused or stopping.")
    return response


async def _metrics(call: Call) -> Response:
    return Response(call.models.render_metrics(), headers={"content-type": Metrics.CONTENT_TYPE})


async def _load(call: Call) -> Response:
    return json_reply({"server_load": sum(each.live_requests for each in call.models.engines)})


async def _version(call: Call) -> Response:
    return json_reply({"version": __version__})


_ALIVE = "200 once a request has run, and through a recovery"
ROUTES = [
    Endpoint("GET", "/health", _health, _ALIVE, public=True, needs_model=False),
    Endpoint("GET", "/ping", _health, _ALIVE, public=True, needs_model=False),
    Endpoint("POST", "/ping", _health, _ALIVE, public=True, needs_model=False),
    Endpoint("GET", "/ready", _ready, "200 while work is welcome", public=True, needs_model=False),
    Endpoint("GET", "/metrics", _metrics, "Prometheus metrics", public=True, needs_model=False),
    Endpoint("GET", "/load", _load, "The number of unfinished requests", needs_model=False),
    Endpoint("GET", "/version", _version, "Selfright's version", needs_model=False),
]
