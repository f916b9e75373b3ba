"""Background responses stay within the store's limit, and are never lost to it."""

import asyncio
import json

import pytest

from selfright.protocol.errors import RequestError, UnavailableError
from selfright.server.http.failures import HttpError
from selfright.server.responses import store as store_module
from selfright.server.responses.event_log import EventLog
from selfright.server.responses.store import ResponseStore, Stored
from tests.support.server import Server, wait_until
from tests.support.traffic import capped, paused, post, refusal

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
    environment = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "SELFRIGHT_FREEZE_TIMEOUT": "600"}
    with Server(tiny_model, *flags, env=environment) as server:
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


def test_one_that_would_not_fit_beside_another_is_refused_at_the_start(small):
    body = LONG | LOGPROBS | {"max_output_tokens": 700}
    with paused(small):
        first = post(small, RESPONSES, **body)
        error = refusal(small.http.post(RESPONSES, json=body), 503)
        post(small, f"{RESPONSES}/{first['id']}/cancel")
        second = post(small, RESPONSES, **body)
        post(small, f"{RESPONSES}/{second['id']}/cancel")
    assert "--max-response-store-bytes" in error["message"]


@pytest.mark.parametrize("release", ["fetched", "left for ten minutes"])
def test_a_result_waits_for_its_client_however_many_follow(monkeypatch, release):
    store = ResponseStore(10_000)
    waiting = Stored(b"", b"x" * 5000, background=True)
    store.hold("waiting", waiting, 1000, 1000)
    store.keep("waiting", waiting)
    assert all(store.keep(str(number), Stored(b"x" * 2000)) for number in range(20))
    with pytest.raises(UnavailableError, match="have not been fetched"):
        store.hold("next", Stored(b""), 6000, 6000)

    if release == "fetched":
        assert store.get("waiting") is waiting
    else:
        monkeypatch.setattr(store_module, "_UNREAD_SECONDS", 0)
    store.hold("next", Stored(b""), 6000, 6000)
    with pytest.raises(HttpError, match="There is no response"):
        store.get("waiting")


def test_events_make_way_for_output_but_not_before_an_open_stream_has_sent_them():
    store = ResponseStore(10_000)
    watched, unwatched = (Stored(b"", background=True, events=EventLog()) for _ in range(2))
    running = {"watched": watched, "unwatched": unwatched}
    events = [b"%100d" % number for number in range(500)]

    async def run():
        for name, stored in running.items():
            store.hold(name, stored, stored.size, stored.size)
        stream, received = store.follow("watched", watched.events, 0), b""
        for number, event in enumerate(events):
            for name, stored in running.items():
                stored.announce([event])
                store.resize(name, stored.size)
                assert watched.size + unwatched.size <= 10_000
            if number % 7 == 0:
                received += await anext(stream)
        watched.events.end()
        return received + b"".join([batch async for batch in stream])

    assert asyncio.run(run()) == b"".join(events)
    with pytest.raises(RequestError, match="Fetch the response without stream"):
        unwatched.events.check_kept(0)
