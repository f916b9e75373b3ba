"""One server behind a key, TLS, CORS and a root path."""

import contextlib
import ssl
import subprocess
from http.client import HTTPSConnection

import httpx
import psutil
import pytest

from selfright.server.app import ROUTES
from tests.support.server import Server, last_words, wait_until
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, capped, refusal

KEYS = ("first-s3cret", "second-s3cret")
BEARER = {"authorization": f"Bearer {KEYS[0]}"}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def guarded(tiny_model, certificate):
    flags = [
        *("--api-key", *KEYS, "--root-path", "/llm/", "--allowed-origins", '["https://a.test"]'),
        *("--ssl-certfile", certificate[0], "--ssl-keyfile", certificate[1]),
        *("--enable-log-requests", "--kv-cache-memory-bytes", "64M", "--hf-token", "hf_s3cret"),
    ]
    environment = {"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_API_KEY": "overridden-s3cret"}
    with Server(tiny_model, *flags, env=environment) as server:
        yield server


def test_every_route_but_health_readiness_and_metrics_needs_the_key(guarded):
    page_files = {"/", "/docs", "/redoc"}
    page_files |= {r.path for r in ROUTES if r.path.endswith((".js", ".css", ".svg"))}
    for prefix in ("", "/llm"):
        open_to_all = {
            route.path
            for route in ROUTES
            if guarded.http.request(route.method, prefix + route.path).status_code != 401
        }
        assert open_to_all == {"/health", "/ping", "/ready", "/metrics", *page_files}


def test_keys_are_matched_whole_and_never_logged(guarded):
    for headers in (BEARER, {"authorization": f"bearer {KEYS[1]}"}, {"x-api-key": KEYS[1]}):
        reply = guarded.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)
        assert reply.status_code == 200
    for value in ("Bearer", "Bearer first", f"Bearer {KEYS[0]}x", KEYS[0], b"Bearer \xe9\xff"):
        reply = guarded.http.get("/v1/models", headers={"authorization": value})
        assert refusal(reply, 401)["code"] == "invalid_api_key" and "s3cret" not in reply.text
    assert "s3cret" not in guarded.log


def test_a_route_that_needs_no_key_holds_no_body(guarded, certificate):
    trusted = ssl.create_default_context(cafile=certificate[0])
    with (
        capped(guarded, cpu_seconds=2, mebibytes=8),
        contextlib.closing(HTTPSConnection("127.0.0.1", guarded.port, context=trusted)) as stranger,
    ):
        stranger.request("POST", "/ping", b"x" * 24 * 2**20, {"content-length": str(30 * 2**20)})
        assert stranger.getresponse().status == 200


def test_no_secret_shows_in_ps(guarded):
    server = psutil.Process(guarded.process.pid)
    assert "s3cret" not in str([each.cmdline() for each in (server, *server.children(True))])
    assert {"--api-key", "--root-path", "/llm/", "--hf-token"} <= set(server.cmdline())
    assert "VLLM_API_KEY" not in guarded.worker.environ()


@pytest.mark.parametrize("background", [False, True])
def test_one_keys_responses_do_not_exist_for_another(guarded, background):
    body = {"input": "Hi", "max_output_tokens": 2, "background": background}
    made = guarded.http.post("/v1/responses", json=body, headers=BEARER).json()
    path = f"/v1/responses/{made['id']}"
    made = wait_until(
        lambda: (now := guarded.http.get(path, headers=BEARER).json()).get("usage") and now
    )
    reference = [{"type": "item_reference", "id": made["output"][0]["id"]}, *HELLO]
    uses = [
        ("GET", path, None),
        ("POST", "/v1/responses", body | {"previous_response_id": made["id"]}),
        ("POST", "/v1/responses", body | {"input": reference}),
        *([("POST", f"{path}/cancel", None)] if background else []),
        ("DELETE", path, None),
    ]
    for headers, status in (({"x-api-key": KEYS[1]}, 404), ({"x-api-key": KEYS[0]}, 200)):
        for method, url, sent in uses:
            reply = guarded.http.request(method, url, json=sent, headers=headers)
            assert reply.status_code == status, (method, url, reply.text)


@pytest.mark.parametrize("salt", [None, "shared"])
@pytest.mark.parametrize(
    "path",
    [
        *(CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"),
        *("/invocations", "/inference/v1/generate"),
    ],
)
def test_keys_share_no_cached_prefix(guarded, path, salt):
    text = f"{path} {salt} " * 20
    turns = [{"role": "user", "content": text}]
    body = {
        COMPLETIONS: {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/inference/v1/generate": {
            "token_ids": list(text.encode()),
            "sampling_params": {"max_tokens": 1},
        },
    }.get(path, {"messages": turns, "max_tokens": 1}) | {"cache_salt": salt}

    def hits(key):
        before = guarded.metric("vllm:prefix_cache_hits_total")
        reply = guarded.http.post(path, json=body, headers={"x-api-key": key})
        assert reply.status_code == 200, reply.text
        return guarded.metric("vllm:prefix_cache_hits_total") - before

    for key in KEYS:  # each caches the template's opening for itself
        guarded.http.post(
            CHAT,
            json={"messages": HELLO, "max_tokens": 1, "cache_salt": salt},
            headers={"x-api-key": key},
        )
    first, again, other = hits(KEYS[0]), hits(KEYS[0]), hits(KEYS[1])
    assert other == first < again - 32


def test_tls_serves_the_certificate(guarded, certificate):
    trusted = ssl.create_default_context(cafile=certificate[0])
    assert httpx.get(f"{guarded.url}/health", verify=trusted, trust_env=False).status_code == 200
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{guarded.port}/health", trust_env=False)


def test_cors_answers_only_the_allowed_origin(guarded):
    for origin, allowed in (("https://a.test", "https://a.test"), ("https://b.test", None)):
        asking = {"origin": origin, "access-control-request-method": "POST"}
        for reply in (
            guarded.http.options(CHAT, headers=asking),
            guarded.http.post(CHAT, headers=asking),
        ):
            assert reply.headers.get("access-control-allow-origin") == allowed


def test_the_description_knows_the_root_path(guarded):
    assert guarded.http.get("/llm/openapi.json", headers=BEARER).json()["servers"] == [
        {"url": "/llm"}
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--api-key", ""), "--api-key must be a key, but it is blank"),
        (("--ssl-certfile", "/no/such.pem"), "/no/such.pem"),
        (("--ssl-keyfile", "key.pem"), "needs --ssl-certfile"),
    ],
)
def test_a_protection_that_cannot_work_ends_the_start(tiny_model, flags, expected):
    assert expected in last_words(tiny_model, *flags)
