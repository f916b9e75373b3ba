"""Background responses stay within the store's limit, and are never lost to it."""

import json

import pytest

from tests.support.server import Server, wait_until
from tests.support.traffic import capped, post, refusal

RESPONSES = "/v1/responses"
LONG = {"input": "Hi", "background": True, "ignore_eos": True, "seed": 1}
LOGPROBS = {"top_logprobs": 20, "include": ["message.output_text.logprobs"]}


@pytest.fixture(scope="module")
def small(tiny_model):
    """A sixteenth of the default store, so 500 tokens stand for 8,000."""
    flags = (
        "--max-response-store-bytes",
        "4M",
        "--max-model-len",
        8192,
        "--kv-cache-memory",
        "64M",
    )
    with Server(tiny_model, *flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) as server:
        post(server, RESPONSES, input="Hi", max_output_tokens=2, **LOGPROBS)
        yield server


def events_of(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]


@pytest.mark.parametrize("tokens", [500, 8000])
def test_one_that_asks_for_more_than_would_fit_is_refused_at_the_start(small, tokens):
    body = LONG | LOGPROBS | {"stream": True, "max_output_tokens": tokens}
    with capped(small, cpu_seconds=1, mebibytes=4):
        error = refusal(small.http.post(RESPONSES, json=body))
    assert "--max-response-store-bytes" in error["message"] and error["param"] == "background"


def test_one_that_fits_can_be_fetched_and_streamed_again(small):
    body = LONG | LOGPROBS | {"stream": True, "max_output_tokens": 250}
    with capped(small, cpu_seconds=5, mebibytes=12):
        events = events_of(small.http.post(RESPONSES, json=body))
    path = f"{RESPONSES}/{events[0]['response']['id']}"
    assert small.http.get(path).json() == events[-1]["response"]
    assert events[-1]["response"]["usage"]["output_tokens"] == 250
    assert events_of(small.http.get(path, params={"stream": True})) == events


@pytest.mark.parametrize("stream", [True, False])
def test_one_that_outgrows_the_store_ends_with_the_cause_and_its_output(small, stream):
    generated = small.metric("vllm:generation_tokens_total")
    with capped(small, cpu_seconds=10, mebibytes=16):
        reply = small.http.post(RESPONSES, json=LONG | LOGPROBS | {"stream": stream})
        started = events_of(reply)[0]["response"] if stream else reply.json()
        wait_until(lambda: small.metric("vllm:generation_tokens_total") > generated)
        wait_until(lambda: not small.http.get("/load").json()["server_load"])
    path = f"{RESPONSES}/{started['id']}"
    ended = wait_until(lambda: (now := small.http.get(path).json()).get("usage") and now)
    assert ended["status"] == "failed" and "--max-response-store-bytes" in ended["error"]["message"]
    assert len(ended["output"][0]["content"][0]["logprobs"]) > 250
