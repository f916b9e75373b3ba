"""Answers one line of a batch file, with the very handlers that serve HTTP."""

from __future__ import annotations

from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request

from selfright.batch.input_file import Line
from selfright.batch.output_file import OutputFile
from selfright.protocol.checks import shown
from selfright.protocol.errors import EngineDeadError, RequestError, UnavailableError
from selfright.server.app import ROUTES
from selfright.server.http.failures import HttpError, openai_envelope
from selfright.server.http.fields import to_body
from selfright.server.http.json_body import parse_json
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service

# Routes that only answer: the rest would change the engine, or make one line depend on another.
_KINDS = ("completions", "responses", "embeddings", "pooling", "classify", "score", "rerank")
_ENDPOINTS = {
    route.path: route
    for route in ROUTES
    if route.method == "POST" and route.path.rpartition("/")[2] in _KINDS
}


class Answerer:
    def __init__(self, service: Service, output: OutputFile) -> None:
        self._service = service
        self._output = output
        scope = {"type": "http", "headers": [], "query_string": b"", "app": Starlette()}
        self._call = Call(service, Request(scope))

    async def row(self, line: Line) -> bytes:
        """Raises only if the engine has stopped, which is no fault of the line."""
        digest = self._output.digest(line)
        custom_id = endpoint = None
        try:
            entry = self._parse(line)
            custom_id = entry.get("custom_id")
            endpoint = _endpoint(entry)
            reply = await endpoint.handler(self._call, _body(entry, endpoint, digest))
        except (EngineDeadError, UnavailableError):
            raise
        except Exception as cause:
            refusal = HttpError.of(cause)
            body = openai_envelope(refusal)
            response = {"status_code": refusal.status, "request_id": digest, "body": body}
            error = {
                "code": refusal.code or body["error"]["type"],
                "message": f"Line {line.number}: {refusal.message}",
                "line": line.number,
            }
            return self._output.row(line, custom_id, endpoint and response, error)
        response = {"status_code": 200, "request_id": digest, "body": msgspec.Raw(reply.body)}
        return self._output.row(line, custom_id, response, None)

    def _parse(self, line: Line) -> dict[str, Any]:
        if line.problem:
            raise RequestError(f"It cannot be read: {line.problem}.", code="invalid_line")
        options = self._service.options
        try:
            entry = parse_json(line.data, options.max_json_depth, options.max_json_items)
        except RequestError as error:
            message = str(error).replace("The body", "The line", 1)
            raise RequestError(message, code="invalid_json_line") from None
        if not isinstance(entry, dict):
            raise RequestError("A line must be a JSON object.", code="invalid_json_line")
        return entry


def _endpoint(entry: dict[str, Any]) -> Endpoint:
    if missing := [key for key in ("custom_id", "url", "body") if entry.get(key) is None]:
        raise RequestError(f"It lacks {', '.join(missing)}.", code="missing_required_parameter")
    if str(method := entry.get("method") or "POST").strip().upper() != "POST":
        raise RequestError(f"method must be POST; got {shown(method)}.", code="invalid_method")
    path = "/" + str(entry["url"]).strip().strip("/")
    if endpoint := _ENDPOINTS.get(path) or _ENDPOINTS.get(path.removeprefix("/v1")):
        return endpoint
    raise RequestError(f"url must be one of {', '.join(sorted(_ENDPOINTS))}.", code="invalid_url")


def _body(entry: dict[str, Any], endpoint: Endpoint, digest: str) -> Any:
    body = to_body(entry["body"], endpoint.bodies)
    for name in ("stream", "background"):
        if getattr(body, name, None):
            raise RequestError(f"{name} cannot be used in a batch.", name)
    # The line itself fixes the seed, so a resumed job draws what an undisturbed one would.
    if getattr(body, "seed", 0) in (None, -1):
        body.seed = int(digest[:15], 16)
    if getattr(body, "request_id", "") is None:
        body.request_id = digest
    if hasattr(body, "store"):
        body.store = False
    return body
