"""OpenTelemetry traces: a span for each HTTP request, and under it vLLM's for each prompt.

The spans are made from a request's record once it has ended, so its tokens pay nothing for them.
Importing this module needs the `otel` extra.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from selfright import __version__
from selfright.protocol.errors import ConfigError
from selfright.server.http.record import Record
from selfright.system.log import get_logger

if TYPE_CHECKING:
    from opentelemetry.context import Context

    from selfright.frontend.engine import Engine
    from selfright.frontend.requests.request import Request

logger = get_logger(__name__)

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_HTTP_PATH = "/v1/traces"
_FLUSH_SECONDS = 1.0


class Tracer:
    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry").handlers = get_logger("selfright").handlers
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "selfright"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("selfright", __version__)

    def report(self, record: Record, method: str, headers: Mapping[str, str]) -> None:
        if (task := record.continues_in) and not task.done():
            task.add_done_callback(lambda _: self.report(record, method, headers))
            return
        span = self._tracer.start_span(
            f"{method} {record.route}",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            _known(
                {
                    "http.request.method": method,
                    "http.route": record.route,
                    "http.response.status_code": record.status,
                    "http.response.header.x-request-id": [record.id],
                }
            ),
            start_time=record.arrived_ns,
        )
        if status := record.error_status:
            span.set_attributes({"error.type": str(status), "error.message": record.reason})
            if status >= 500:  # by OpenTelemetry's rules, a refusal is not the server's error
                span.set_status(trace.StatusCode.ERROR, record.reason)
        for engine, request in record.work if span.is_recording() else ():
            self._report_prompt(trace.set_span_in_context(span), engine, request)
        record.work.clear()  # a connection's timers keep its last request's context
        span.end()

    def close(self) -> None:
        """A collector that does not answer must not hold up the server's exit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)

    def _report_prompt(self, parent: Context, engine: Engine, request: Request) -> None:
        began, now = request.timings.arrival_time, time.time()
        last_at = max(choice.last_token_at for choice in request.choices)
        has_end = request.finished and last_at and not request.error
        seconds = (last_at if has_end else time.monotonic()) - request.arrived_at
        ended = began + seconds
        attributes = _attributes(engine, request) | {"gen_ai.latency.e2e": seconds}
        span = self._tracer.start_span(
            "llm_request", parent, attributes=attributes, start_time=_nanoseconds(began)
        )
        for restart in engine.restarts:
            pause = restart.recovered_after
            if restart.time < ended and began < (now if pause is None else restart.time + pause):
                facts = {"cause": restart.cause, "replica": restart.replica, "seconds": pause}
                span.add_event("recovery", _known(facts), _nanoseconds(max(restart.time, began)))
        if request.error:
            span.set_status(trace.StatusCode.ERROR, type(request.error).__name__)
        span.end(_nanoseconds(ended))


def _exporter(endpoint: str) -> SpanExporter:
    """vLLM's default is gRPC. An address that ends in OTLP's own path can only mean HTTP."""
    usual = "http/protobuf" if endpoint.rstrip("/").endswith(_HTTP_PATH) else "grpc"
    protocol = os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or usual
    logger.info("Traces are sent over OTLP, as %s.", protocol)
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    if protocol != "http/protobuf":
        raise ConfigError(f"{_PROTOCOL} must be grpc or http/protobuf; got {protocol!r}.")
    if not endpoint.startswith(("http://", "https://")):
        raise ConfigError("Over HTTP, --otlp-traces-endpoint must start with http:// or https://.")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    has_path = urlsplit(endpoint).path.strip("/")
    return over_http.OTLPSpanExporter(endpoint if has_path else endpoint.rstrip("/") + _HTTP_PATH)


def _attributes(engine: Engine, request: Request) -> dict[str, Any]:
    choices, params = request.choices, request.params
    scheduled = request.timings.scheduled_ts
    first = min((choice.first_token_at for choice in choices if choice.first_token_at), default=0)
    last = max(choice.last_token_at for choice in choices)
    model = request.adapter.name if request.adapter else engine.config.served_model_names[0]
    latencies = {
        "time_in_queue": (request.timings.queued_ts, scheduled),
        "time_to_first_token": (request.arrived_at, first),
        "time_in_model_prefill": (scheduled, first),
        "time_in_model_decode": (first, last),
        "time_in_model_inference": (scheduled, last),
    }
    return _known(
        {
            "gen_ai.request.id": request.request_id,
            "gen_ai.request.n": len(choices),
            "gen_ai.request.max_tokens": request.max_tokens or None,
            "gen_ai.request.temperature": getattr(params, "temperature", None),
            "gen_ai.request.top_p": getattr(params, "top_p", None),
            "gen_ai.response.model": model,
            "gen_ai.response.finish_reasons": sorted({c.finish_reason or "abort" for c in choices}),
            "gen_ai.usage.prompt_tokens": len(request.prompt_token_ids),
            "gen_ai.usage.completion_tokens": sum(len(choice.tokens) for choice in choices),
            **{f"gen_ai.latency.{n}": end - start for n, (start, end) in latencies.items() if end},
        }
    )


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
