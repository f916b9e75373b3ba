"""The page's files, and the figures that it polls.

A browser cannot send a key when it opens a page, so the files are public. They hold nothing about
this server: all that the page shows comes from routes that need the key.
"""

from __future__ import annotations

import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from starlette.responses import Response

from selfright.frontend.metrics import Counter, Gauge, Histogram
from selfright.server.http.replies import json_reply
from selfright.server.models.interface import Model
from selfright.server.routing import Call, Endpoint

STATUS_PATH = "/page/status"
_FOLDER = Path(__file__).parent / "static"
_PAGES = {"index.html": ("/",), "reference.html": ("/docs", "/redoc")}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Were a model's text ever taken for markup, it could still run nothing and reach nobody.
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def _file(content: bytes, media_type: str, call: Call) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)


async def _status(call: Call) -> Response:
    """The figures are the whole server's."""
    models = call.models
    series = [each for model in models.all if model.metrics for each in model.metrics.snapshot()]

    def values(name: str) -> list[float]:
        return [
            s.value for s in series if isinstance(s, Counter | Gauge) and s.name == f"vllm:{name}"
        ]

    def timing(name: str) -> dict[str, float]:
        found = [s for s in series if isinstance(s, Histogram) and s.name == f"vllm:{name}_seconds"]
        return {"count": sum(s.count for s in found), "sum": sum(s.sum for s in found)}

    restarts = [{"model": m.name, **asdict(each)} for m in models.all for each in m.restarts]
    return json_reply(
        {
            "time": time.time(),
            "started": models.started_at,
            "models": [_describe(model) for model in models.all],
            "loading": not models.started,
            "ready": models.started and models.ready,
            "replicas": max((engine.replicas for engine in models.engines), default=0),
            "prompt_tokens": sum(values("prompt_tokens")),
            "output_tokens": sum(values("generation_tokens")),
            "running": sum(values("num_requests_running")),
            "waiting": sum(values("num_requests_waiting")),
            "cache_usage": max(values("kv_cache_usage_perc"), default=0),
            "first_token": timing("time_to_first_token"),
            "between_tokens": timing("inter_token_latency"),
            "restarts": sorted(restarts, key=lambda restart: restart["time"]),
        }
    )


def _describe(model: Model) -> dict[str, Any]:
    state: str = model.state
    if state == "loaded" and model.engine and not model.engine.ready:
        is_recovering = any(each.recovered_after is None for each in model.restarts)
        is_recovering &= not model.engine.training.is_paused
        state = "recovering" if is_recovering else state if model.engine.draining else "paused"
    return {
        "name": model.name,
        "names": model.names,
        "state": state,
        "error": model.error,
        "pinned": model.pinned,
        **(model.traits._asdict() if model.traits else {}),
    }


def _serving(path: Path) -> list[Endpoint]:
    handler = partial(_file, path.read_bytes(), _TYPES[path.suffix])
    routes = _PAGES.get(path.name, (f"/page/{path.name}",))
    return [Endpoint("GET", r, handler, path.name, public=True, needs_model=False) for r in routes]


ROUTES = [
    Endpoint("GET", STATUS_PATH, _status, "What the page shows", needs_model=False),
    *(
        route
        for path in sorted(_FOLDER.iterdir())
        if path.suffix in _TYPES
        for route in _serving(path)
    ),
]
