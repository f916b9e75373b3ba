"""One request, followed through its reply, the log and an OTLP receiver."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server, wait_until
from tests.support.traffic import COMPLETIONS, connect, data_of, paused, refusal, wait_for_load
from tests.support.wide import wide_only

ASK = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "temperature": 0.5}
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def lines_about(server, request_id, count=1):
    def found():
        lines = [line for line in server.log.splitlines() if f" [{request_id}] " in line]
        return len(lines) >= count and lines

    return wait_until(found, 20, f"the log's lines about {request_id}")


def test_a_reply_and_its_line_have_the_id_and_a_refusals_line_the_reason(tiny):
    reply = tiny.http.post(COMPLETIONS, json=ASK)
    made = reply.headers["x-request-id"]
    assert reply.json()["id"] == f"cmpl-{made}"
    assert lines_about(tiny, made)[0].endswith('HTTP/1.1" 200')

    for name, path, body, headers in (
        ("invalid", COMPLETIONS, ASK | {"top_p": 7}, {}),
        ("no route", "/nonesuch", {}, {}),
        ("foreign", COMPLETIONS, ASK, {"origin": "https://following.example"}),
    ):
        reply = tiny.http.post(path, json=body, headers=headers | {"x-request-id": name})
        assert reply.headers["x-request-id"] == name
        ending = f'" {reply.status_code} {reply.json()["error"]["message"]}'
        wait_until(lambda n=name, e=ending: lines_about(tiny, n)[-1].endswith(e), 20)

    with connect(tiny) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        made = client.recv(4096).decode().partition("x-request-id: ")[2][:32]
    assert "400 The request is not valid HTTP" in lines_about(tiny, made)[0]

    with paused(tiny):
        options = {"json": ASK | {"stream": True}, "headers": {"x-request-id": "impatient"}}
        with tiny.http.stream("POST", COMPLETIONS, **options):
            wait_for_load(tiny, 1)
        assert "client left" in lines_about(tiny, "impatient", 2)[1]


@contextlib.contextmanager
def grpc_receiver(received):
    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(0)


@contextlib.contextmanager
def http_receiver(received):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@pytest.mark.parametrize("receiver", [grpc_receiver, *wide_only(http_receiver)])
def test_a_receiver_gets_the_spans_under_the_callers_trace_with_the_recovery(receiver):
    flags = ("--skip-tokenizer-init", "--kv-cache-memory-bytes", "16M", "--enable-log-requests")
    env = {"no_proxy": "*", "no_grpc_proxy": "127.0.0.1", "SELFRIGHT_FREEZE_TIMEOUT": "600"}
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "followed"}
    with (
        receiver(received := []) as endpoint,
        Server(
            random_checkpoint("llama"), *flags, "--otlp-traces-endpoint", endpoint, env=env
        ) as server,
    ):
        with contextlib.ExitStack() as stack:
            with paused(server):
                options = {"json": ASK | {"stream": True, "request_id": "own"}, "headers": headers}
                stream = stack.enter_context(server.http.stream("POST", COMPLETIONS, **options))
                server.worker.kill()
            assert data_of(stream.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
        why = refusal(server.http.post(COMPLETIONS, json={}, headers={"traceparent": "nonsense"}))
        unsampled = {"traceparent": f"00-{TRACE}-{PARENT}-00"}
        assert server.http.post(COMPLETIONS, json=ASK, headers=unsampled).is_success
        assert server.http.get("/health").is_success
        assert "Request 'cmpl-own': 3 prompt tokens" in lines_about(server, "followed")[0]

        with paused(server):
            options = {"json": ASK | {"stream": True}, "headers": {"x-request-id": "cut"}}
            with server.http.stream("POST", COMPLETIONS, **options) as stream:
                server.process.send_signal(2)
                assert "error" in json.dumps(data_of(stream.iter_lines()))
            assert server.wait_exit() == 0  # which sends what it still holds
        assert "ended with an error: The engine shut down" in lines_about(server, "cut")[-1]

    batches = [batch for export in received for batch in export.resource_spans]
    assert {attributes(batch.resource)["service.name"] for batch in batches} == {"selfright"}
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    prompt, request, refused, _, cut = spans
    assert prompt.trace_id.hex() == request.trace_id.hex() == TRACE != refused.trace_id.hex()
    assert (request.parent_span_id.hex(), prompt.parent_span_id) == (PARENT, request.span_id)
    assert (request.name, prompt.name) == (f"POST {COMPLETIONS}", "llm_request")
    assert request.start_time_unix_nano < prompt.start_time_unix_nano
    assert prompt.end_time_unix_nano < request.end_time_unix_nano
    told = {name.removeprefix("gen_ai."): value for name, value in attributes(prompt).items()}
    assert (told["usage.prompt_tokens"], told["usage.completion_tokens"]) == (3, 4)
    assert (told["request.id"], told["request.temperature"]) == ("cmpl-own", 0.5)
    assert 0 < told["latency.time_in_queue"] < told["latency.time_to_first_token"]
    assert told["latency.time_to_first_token"] <= told["latency.e2e"]
    [event] = prompt.events
    assert event.name == "recovery" and "SIGKILL" in attributes(event)["cause"]
    assert attributes(refused)["error.message"] == why["message"]
    assert (refused.status.code, cut.status.code) == (0, cut.status.STATUS_CODE_ERROR)
