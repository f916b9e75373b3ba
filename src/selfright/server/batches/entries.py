"""A line of a batch file as a call to one of the handlers that serve HTTP."""

from __future__ import annotations

from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request

from selfright.protocol.checks import shown
from selfright.protocol.errors import RequestError
from selfright.server.batches.input_file import Line
from selfright.server.http.failures import HttpError, openai_envelope
from selfright.server.http.fields import to_body
from selfright.server.http.json_body import parse_json
from selfright.server.models.one import OneModel
from selfright.server.openai import routes as openai
from selfright.server.options import ServerOptions
from selfright.server.pooling import embeddings, scoring
from selfright.server.responses import routes as responses
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service

# Routes that only answer: the rest would change the engine, or make one line depend on another.
_KINDS = ("completions", "responses", "embeddings", "pooling", "classify", "score", "rerank")
_ENDPOINTS: dict[str, Endpoint] = {
    route.path: route
    for module in (openai, responses, embeddings, scoring)
    for route in module.ROUTES
    if route.method == "POST" and route.path.rpartition("/")[2] in _KINDS
}


def call_without_client(service: Service) -> Call:
    scope = {"type": "http", "headers": [], "query_string": b"", "app": Starlette()}
    call = Call(OneModel(service), Request(scope))
    call.service = service
    return call


def parse_entry(line: Line, options: ServerOptions) -> dict[str, Any]:
    if line.problem:
        raise RequestError(f"It cannot be read: {line.problem}.", code="invalid_line")
    try:
        entry = parse_json(line.data, options.max_json_depth, options.max_json_items)
    except RequestError as error:
        message = str(error).replace("The body", "The line", 1)
        raise RequestError(message, code="invalid_json_line") from None
    if not isinstance(entry, dict):
        raise RequestError("A line must be a JSON object.", code="invalid_json_line")
    return entry


def entry_endpoint(entry: dict[str, Any]) -> Endpoint:
    if missing := [key for key in ("custom_id", "url", "body") if entry.get(key) is None]:
        raise RequestError(f"It lacks {', '.join(missing)}.", code="missing_required_parameter")
    if str(method := entry.get("method") or "POST").strip().upper() != "POST":
        raise RequestError(f"method must be POST; got {shown(method)}.", code="invalid_method")
    return endpoint_at(str(entry["url"]), "url")


def endpoint_at(url: str, param: str) -> Endpoint:
    path = "/" + url.strip().strip("/")
    if endpoint := _ENDPOINTS.get(path) or _ENDPOINTS.get(path.removeprefix("/v1")):
        return endpoint
    raise RequestError(
        f"{param} must be one of {', '.join(sorted(_ENDPOINTS))}.", param, code="invalid_url"
    )


def entry_body(entry: dict[str, Any], endpoint: Endpoint, digest: str) -> Any:
    """`digest` is in hexadecimal, and stands for this line of this job."""
    body = to_body(entry["body"], endpoint.bodies)
    for name in ("stream", "background"):
        if getattr(body, name, None):
            raise RequestError(f"{name} cannot be used in a batch.", name)
    if getattr(body, "encoding_format", None) in ("bytes", "bytes_only"):
        raise RequestError("A batch's replies are JSON: use base64.", "encoding_format")
    # The line itself fixes the seed, so a resumed job draws what an undisturbed one would.
    if getattr(body, "seed", 0) in (None, -1):
        body.seed = int(digest[:15], 16)
    if getattr(body, "request_id", "") is None:
        body.request_id = digest
    if hasattr(body, "store"):
        body.store = False
    return body


def refusal_fields(
    refusal: HttpError, line: Line, digest: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `response` and the `error` of a failed line's row."""
    body = openai_envelope(refusal)
    error = {
        "code": refusal.code
        or ("server_error" if refusal.status >= 500 else "invalid_request_error"),
        "message": f"Line {line.number}: {refusal.message}",
        "line": line.number,
    }
    return {"status_code": refusal.status, "request_id": digest, "body": body}, error
