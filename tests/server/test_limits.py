"""Each default limit, just past its value and at or near it, under caps on time and memory."""

import contextlib
import json

import pytest

from tests.support.server import wait_until
from tests.support.traffic import (
    CHAT,
    COMPLETIONS,
    HELLO,
    capped,
    connect,
    head,
    paused,
    post,
    refusal,
    send,
    streamed,
    wait_for_load,
)

MIB = 2**20


def nested(depth):
    return "[" * depth + "]" * depth


def nested_schema(depth):
    return (
        {"type": "integer"} if depth == 1 else {"type": "array", "items": nested_schema(depth - 1)}
    )


def padded(size):
    start = b'{"prompt": "a", "max_tokens": 1, "padding": "'
    return start + b"x" * (size - len(start) - 2) + b'"}'


def tools(count):
    return [{"type": "function", "function": {"name": f"tool{i}"}} for i in range(count)]


# For each flag: its default, a route, and a body of a given size. /tokenize stands in for a chat
# that is within the limit under test but not within the tiny model's context.
LIMITS = {
    "--max-messages": (32768, "/tokenize", lambda size: {"messages": HELLO * size}),
    "--max-tools": (2048, "/tokenize", lambda size: {"messages": HELLO, "tools": tools(size)}),
    "--max-stop-strings": (
        4096,
        COMPLETIONS,
        lambda size: {"stop": [f"<{i}>" for i in range(size)]},
    ),
    "--max-prompts": (2048, COMPLETIONS, lambda size: {"prompt": [[5 + i] for i in range(size)]}),
    "--max-n": (16384, f"{COMPLETIONS}/render", lambda size: {"n": size}),
    "--max-choices": (
        65536,
        f"{COMPLETIONS}/render",
        lambda size: {"prompt": ["a"] * 8, "n": -(-size // 8)},
    ),
    "--max-logprobs": (20, COMPLETIONS, lambda size: {"logprobs": size}),
    "--max-json-depth": (256, COMPLETIONS, lambda size: {"deep": json.loads(nested(size - 1))}),
    "--max-json-items": (MIB, COMPLETIONS, lambda size: {"many": [""] * (size - 6)}),
    "--max-schema-depth": (128, COMPLETIONS, lambda size: {"guided_json": nested_schema(size)}),
    "--max-tokenize-tokens": (MIB, "/detokenize", lambda size: {"tokens": [300] * size}),
}


@pytest.mark.parametrize("flag", LIMITS)
@pytest.mark.wide(sample=4)
def test_a_limit_admits_its_value_and_names_itself_past_that(tiny, flag):
    limit, path, fields = LIMITS[flag]
    plain = {"prompt": "a", "max_tokens": 1}
    with capped(tiny, cpu_seconds=2, mebibytes=200):
        message = refusal(tiny.http.post(path, json=plain | fields(limit + 1)))["message"]
    assert flag in message and str(limit) in message
    with capped(tiny, cpu_seconds=10, mebibytes=400):
        post(tiny, path, **plain | fields(limit))


def test_ten_times_the_choices_that_openai_allows(tiny):
    with capped(tiny, cpu_seconds=5, mebibytes=100):
        reply = post(tiny, CHAT, messages=HELLO, n=1280, max_tokens=1, logprobs=True)
    assert [choice["index"] for choice in reply["choices"]] == list(range(1280))


def test_the_body(tiny):
    too_large = padded(32 * MIB + 1)
    in_chunks = (too_large[at : at + MIB] for at in range(0, len(too_large), MIB))
    with capped(tiny, cpu_seconds=5, mebibytes=200):
        for content in (too_large, in_chunks):
            error = refusal(tiny.http.post(COMPLETIONS, content=content), 413)
            assert "--max-body-bytes" in error["message"]
        assert tiny.http.post(COMPLETIONS, content=padded(32 * MIB)).status_code == 200


def test_a_small_request_for_a_huge_reply(cramped):
    request = {"prompt": " echo" * 2000, "n": 200, "echo": True, "max_tokens": 0}
    assert "--max-reply-bytes" in refusal(cramped.http.post(COMPLETIONS, json=request))["message"]
    assert len(streamed(cramped, COMPLETIONS, **request)) == 200


@pytest.mark.wide
def test_a_prompt_of_20_megabytes_is_refused_without_being_tokenized(tiny):
    text = "Some ordinary words. " * 1_000_000
    for path, body in [
        (COMPLETIONS, {"prompt": text}),
        (COMPLETIONS, {"prompt": [1234] * 4_000_000}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
    ]:
        content = json.dumps(body, separators=",:")
        with capped(tiny, cpu_seconds=2, mebibytes=400):  # tokenizing it takes 20 s
            error = refusal(tiny.http.post(path, content=content))
        assert error["code"] == "context_length_exceeded"


def test_the_size_of_a_schema(tiny):
    def send_schema(size):
        schema = {"type": "integer", "description": "x" * size}
        return tiny.http.post(COMPLETIONS, json={"prompt": "a", "guided_json": schema})

    with capped(tiny, cpu_seconds=5, mebibytes=200):
        assert "--max-schema-bytes" in refusal(send_schema(4 * MIB))["message"]
        assert send_schema(4 * MIB - 1024).status_code == 200


def test_a_schema_that_takes_too_long(cramped):
    schema = {"enum": [f"value {number}" for number in range(20000)]}
    error = refusal(cramped.http.post(COMPLETIONS, json={"prompt": "a", "guided_json": schema}))
    assert "--schema-compile-timeout" in error["message"]


def test_bytes_in_flight_hold_back_large_requests_but_not_small_ones(cramped):
    large = padded(600_000)
    with paused(cramped), connect(cramped) as first:
        first.sendall(head(COMPLETIONS, len(large)) + large)
        wait_for_load(cramped, 1)
        second = cramped.http.post(COMPLETIONS, content=large)
        assert "--max-bytes-in-flight" in refusal(second, 503)["message"]
        assert second.headers["retry-after"]
        post(cramped, "/tokenize", prompt="a")
    wait_until(lambda: cramped.http.post(COMPLETIONS, content=padded(2 * MIB)).status_code == 200)


def test_a_full_queue_refuses_but_an_idle_server_admits_anything(cramped):
    request = {"prompt": "a", "max_tokens": 1}
    assert len(post(cramped, COMPLETIONS, **request, n=50)["choices"]) == 50
    with contextlib.ExitStack() as stack:
        with paused(cramped):
            admitted = [
                stack.enter_context(send(cramped, COMPLETIONS, **request)) for _ in range(8)
            ]
            wait_for_load(cramped, 8)
            response = cramped.http.post(COMPLETIONS, json=request | {"n": 5, "stream": True})
            assert "--max-num-queued-reqs" in refusal(response, 503)["message"]
            assert response.headers["retry-after"]
            assert cramped.http.get("/health").status_code == 200
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in admitted)


def test_headers_and_malformed_http(tiny):
    assert tiny.http.get("/health", headers={"cookie": "x" * 60_000}).status_code == 200
    for request, status, text in [
        (b"GET /health HTTP/1.1\r\ncookie: " + b"x" * 65_536, b"431", b"--max-header-bytes"),
        (b"not http at all\r\n\r\n", b"400", b'{"error":'),
    ]:
        with connect(tiny) as connection:
            connection.sendall(request)
            reply = connection.recv(4096)
        assert reply.split()[1] == status and text in reply


def test_an_offer_of_http2_is_declined_and_its_request_served(tiny):
    """As Java's HttpClient makes it."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEA"}
    for size in (1, 100_000, 1):
        reply = tiny.http.post("/tokenize", json={"prompt": " a" * size}, headers=offer)
        assert reply.json()["count"] == size
