"""What clients see while a server starts, idles and stops."""

import contextlib
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server, last_words, wait_until
from tests.support.traffic import (
    CHAT,
    COMPLETIONS,
    HELLO,
    connect,
    data_of,
    head,
    paused,
    post,
    refusal,
    wait_for_load,
)

STREAM = {"prompt": [5], "max_tokens": 20, "ignore_eos": True, "stream": True}


@pytest.fixture
def launch():
    """Launches servers that have no tokenizer, and so start at once."""
    with contextlib.ExitStack() as stack:

        def launched(*flags, env=None, **options):
            flags = ("--skip-tokenizer-init", "--kv-cache-memory-bytes", "16M", *flags)
            env = {"SELFRIGHT_FREEZE_TIMEOUT": "600"} | (env or {})
            server = Server(random_checkpoint("llama"), *flags, env=env, **options)
            stack.callback(server.stop)
            return server

        yield launched


def test_sigterm_refuses_new_work_and_lets_open_streams_finish(launch):
    server = launch().wait_ready()
    with contextlib.ExitStack() as stack:
        with paused(server):
            stream = stack.enter_context(server.http.stream("POST", COMPLETIONS, json=STREAM))
            server.process.terminate()
            wait_until(lambda: server.http.get("/ready").status_code == 503)
            assert server.http.get("/health").status_code == 200
            assert (
                "shutting down"
                in refusal(server.http.post(COMPLETIONS, json=STREAM), 503)["message"]
            )
        assert data_of(stream.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
    assert server.wait_exit() == 0
    assert all(line.startswith("INFO") for line in server.log.splitlines()), server.log


def test_a_half_sent_body_gets_a_503_at_the_end(launch):
    server = launch().wait_ready()
    with connect(server) as client:
        client.sendall(head(COMPLETIONS, 100) + b'{"prompt": ')
        server.http.get("/health")  # by its reply, the earlier bytes have been read
        server.process.terminate()
        assert client.recv(4096).startswith(b"HTTP/1.1 503")
    assert server.wait_exit() == 0
    assert all(line.startswith("INFO") for line in server.log.splitlines()), server.log


@pytest.mark.parametrize(
    ("flags", "number"), [(("--shutdown-timeout", 0.3), signal.SIGTERM), ((), signal.SIGINT)]
)
@pytest.mark.wide(sample=1)
def test_what_is_still_open_at_the_end_gets_an_error(launch, flags, number):
    server = launch(*flags).wait_ready()
    with paused(server), ThreadPoolExecutor(2) as pool:
        stream, whole = (
            pool.submit(server.http.post, COMPLETIONS, json=STREAM | {"stream": streams})
            for streams in (True, False)
        )
        wait_for_load(server, 2)
        server.process.send_signal(number)
        [event] = data_of(stream.result(20).text.split("\n"))
        assert "shut down" in event["error"]["message"]
        assert refusal(whole.result(20), 503) == event["error"]
    assert server.wait_exit() == 0


def test_when_the_engine_gives_up_streams_and_the_log_say_why(launch):
    server = launch(env={"SELFRIGHT_MAX_RESTARTS": "0"}).wait_ready()
    with paused(server), server.http.stream("POST", COMPLETIONS, json=STREAM) as stream:
        server.worker.kill()
        assert "SIGKILL" in data_of(stream.iter_lines())[-1]["error"]["message"]
    assert server.wait_exit() == 1
    assert "SIGKILL" in "".join(server.log.splitlines()[-5:])


def test_an_early_request_waits_for_the_model_while_health_says_no(launch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    module = ("-m", "selfright.entrypoints.openai.api_server")
    server = launch("--port", port, env={"VLLM_API_KEY": "k"}, command=module)
    address = f"http://127.0.0.1:{port}"
    with (
        httpx.Client(base_url=address, timeout=120, trust_env=False) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        with paused(server):
            body = STREAM | {"stream": False, "return_token_ids": True}
            early = pool.submit(http.post, COMPLETIONS, json=body, headers={"x-api-key": "k"})
            assert http.get("/health").status_code == http.get("/ready").status_code == 503
            assert http.get("/version").status_code == 401
        assert len(early.result().json()["choices"][0]["token_ids"]) == 20
        assert http.get("/health").status_code == 200


@pytest.mark.wide
def test_an_idle_server_never_wakes_and_one_without_a_tokenizer_says_so(launch):
    server = launch("--disable-log-stats").wait_ready()
    [choice] = post(server, COMPLETIONS, prompt=[5, 6], logprobs=0, echo=True)["choices"]
    assert choice["logprobs"]["tokens"][:2] == ["token_id:5", "token_id:6"]
    for path, body in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "text"})):
        assert "--skip-tokenizer-init" in refusal(server.http.post(path, json=body))["message"]

    def sleeps_for_a_second():
        switches = psutil.Process(server.process.pid).num_ctx_switches
        before = switches()
        time.sleep(1)
        return switches() == before

    wait_until(sleeps_for_a_second, 10)


@pytest.mark.wide
def test_an_unknown_parser_ends_the_start(tiny_model):
    words = last_words(tiny_model, "--tool-call-parser", "nonesuch")
    assert "nonesuch" in words and "hermes" in words
