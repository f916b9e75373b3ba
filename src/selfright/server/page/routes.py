"""The page's files, and the figures that it polls.

A browser cannot send a key when it opens a page, so the files are public. They hold nothing about
this server: all that the page shows comes from routes that need the key.
"""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from statistics import fmean

from starlette.responses import Response

from selfright.frontend.metrics import Gauge, Histogram
from selfright.server.http.replies import json_reply
from selfright.server.routing import Call, Endpoint

STATUS_PATH = "/page/status"
_FOLDER = Path(__file__).parent / "static"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Were a model's text ever taken for markup, it could still run nothing and reach nobody.
PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def _file(content: bytes, media_type: str, call: Call) -> Response:
    return Response(content, headers=PAGE_HEADERS, media_type=media_type)


async def _status(call: Call) -> Response:
    engine = call.service.engine
    series, totals = engine.metrics.snapshot(), engine.metrics.totals()

    def timing(name: str) -> dict[str, float]:
        found = [s for s in series if isinstance(s, Histogram) and s.name == f"vllm:{name}_seconds"]
        return {"count": sum(s.count for s in found), "sum": sum(s.sum for s in found)}

    caches = [s for s in series if isinstance(s, Gauge) and s.name == "vllm:kv_cache_usage_perc"]
    return json_reply(
        {
            "time": time.time(),
            "started": call.service.started,
            "models": call.service.model_names,
            "generates": engine.generates,
            "ready": engine.ready,
            "replicas": engine.replicas,
            "prompt_tokens": totals["vllm:prompt_tokens"],
            "output_tokens": totals["vllm:generation_tokens"],
            "running": totals["vllm:num_requests_running"],
            "waiting": totals["vllm:num_requests_waiting"],
            "cache_usage": fmean(cache.value for cache in caches),
            "first_token": timing("time_to_first_token"),
            "between_tokens": timing("inter_token_latency"),
            "restarts": engine.restarts,
        }
    )


def _serving(path: Path) -> Endpoint:
    route = "/" if path.name == "index.html" else f"/page/{path.name}"
    handler = partial(_file, path.read_bytes(), _TYPES[path.suffix])
    return Endpoint("GET", route, handler, path.name, public=True, needs_model=False)


ROUTES = [
    Endpoint("GET", STATUS_PATH, _status, "What the page shows"),
    *(_serving(path) for path in sorted(_FOLDER.iterdir()) if path.suffix in _TYPES),
]
