"""Nothing outlives the server or the LLM that started it, and nothing piles up while they run."""

import gc
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from selfright import LLM, SamplingParams
from tests.faults.support import DEADLINE, in_background, is_gone, stream_over_http
from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server, wait_until

MiB = 2**20
LONG = {"prompt": [5, 6, 7], "max_tokens": 60, "ignore_eos": True}


def shared_memory_of(process):
    """Named shared memory would outlive its owner."""
    return [region.path for region in process.memory_maps() if region.path.startswith("/dev/shm")]


def assert_all_gone(processes):
    try:
        wait_until(lambda: all(map(is_gone, processes)), seconds=5)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.parametrize("state", ["loading", "idle", "generating", "stopped"])
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
@pytest.mark.wide(sample=3)
def test_nothing_outlives_the_server(faults, state, name):
    faults.set(**({"load": "hold"} if state == "loading" else {"hold_at": 30}))
    server = Server(random_checkpoint("llama"), "--skip-tokenizer-init", env=faults.environment)
    try:
        if state != "loading":
            server.wait_ready()
        if state == "generating":
            stream = in_background(lambda: stream_over_http(server, **LONG))
        if state in ("loading", "generating"):
            faults.wait_held()
        if state == "stopped":
            server.worker.suspend()
        front_end = psutil.Process(server.process.pid)
        processes = [front_end, *front_end.children(recursive=True)]
        [port] = [c.laddr.port for c in front_end.net_connections() if c.status == "LISTEN"]
        assert len(processes) == 2
        assert not any(map(shared_memory_of, processes))

        front_end.send_signal(signal.Signals[name])
        if (state, name) == ("generating", "SIGTERM"):
            wait_until(lambda: server.http.get("/ready").status_code == 503)
            faults.set()
            assert len(stream.result(DEADLINE)[0].tokens) == 60  # it was drained
        assert_all_gone(processes)
        socket.create_server(("127.0.0.1", port)).close()
        assert "Traceback" not in server.log
    finally:
        server.stop()


def test_a_fork_neither_uses_the_engine_nor_keeps_its_worker_alive(tmp_path):
    script = f"""
import os, sys
from selfright import LLM
llm = LLM({str(random_checkpoint("llama"))!r}, skip_tokenizer_init=True)
if os.fork() == 0:
    try:
        llm.generate([5, 6], use_tqdm=False)
    except RuntimeError as error:
        print(error, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert "after forking" in process.stdout.readline()
        children = psutil.Process(process.pid).children()
        [worker] = [child for child in children if "selfright.worker.main" in child.cmdline()]
        process.kill()
        assert_all_gone([worker])


@pytest.mark.wide
def test_deleting_an_llm_frees_everything_without_the_collector():
    process = psutil.Process()

    def one_round():
        llm = LLM(random_checkpoint("llama", tokenizer=True))
        llm.generate(["one", "two"], SamplingParams(max_tokens=4), use_tqdm=False)
        del llm
        held = (threading.active_count(), process.num_fds(), len(process.children()))
        return held, process.memory_info().rss

    gc.collect()
    gc.disable()
    try:
        children = len(process.children())
        rounds = [one_round() for _ in range(5)]
    finally:
        gc.enable()
    assert rounds[0][0][2] == children
    assert all(now <= first for now, first in zip(rounds[-1][0], rounds[0][0], strict=True))
    assert rounds[-1][1] - rounds[1][1] < 20 * MiB  # one tokenizer takes more


@pytest.fixture(scope="module")
def server():
    flags = ("--disable-log-stats", "--num-gpu-blocks-override", 256, "--uvicorn-log-level=warning")
    with Server(random_checkpoint("llama", tokenizer=True), *flags) as running:
        yield running


def test_an_idle_server_never_wakes(server):
    stream_over_http(server, **LONG)
    processes = [psutil.Process(server.process.pid), server.worker]

    def switches():
        threads = [psutil.Process(thread.id) for p in processes for thread in p.threads()]
        return sum(sum(thread.num_ctx_switches()) for thread in threads)

    def stays_asleep():
        before = switches()
        time.sleep(1.5)
        return switches() == before

    wait_until(stays_asleep, seconds=20)


@pytest.mark.wide
def test_memory_and_open_files_level_off(server):
    """5,000 short requests, 500 aborted streams and 500 distinct schemas, in five equal parts."""

    def post(connection, **fields):
        body = json.dumps({"model": server.model, "max_tokens": 1, **fields})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def connect():
        return closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=DEADLINE))

    def client(numbers):
        with connect() as connection:
            for number in numbers:
                post(connection, prompt=f"{number}").read()
                if number % 10:
                    continue
                schema = {"type": "integer", "minimum": number}
                post(connection, prompt="n:", structured_outputs={"json": schema}).read()
                with connect() as dropped:
                    endless = {"stream": True, "max_tokens": 4000, "ignore_eos": True}
                    post(dropped, prompt=f"{number}", **endless).close()

    def held_after(part):
        with ThreadPoolExecutor(20) as pool:
            list(pool.map(client, (range(at, at + 50) for at in range(part, part + 1000, 50))))
        wait_until(lambda: not server.metric("vllm:kv_cache_usage_perc"))
        assert server.metric("vllm:num_requests_waiting") == 0
        return [(p.memory_info().rss, p.num_fds()) for p in processes]

    processes = [psutil.Process(server.process.pid), server.worker]
    _, settled, _, _, last = map(held_after, range(0, 5000, 1000))
    for (memory_before, files_before), (memory, files) in zip(settled, last, strict=True):
        assert memory - memory_before < 12 * MiB
        assert files <= files_before + 1
    assert server.metric("selfright:worker_restarts_total") == 0
