"""What clients and orchestrators see of a real server while its workers die."""

import itertools
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.faults.support import (
    DEADLINE,
    SHORT_FREEZE,
    Faults,
    in_background,
    is_gone,
    last_five_lines,
    poison,
    stream_over_http,
)
from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server, wait_until
from tests.support.wide import fewer

STORY = {"prompt": "Once upon a time", "max_tokens": 60, "seed": 1, "ignore_eos": True}
RESTARTS = "selfright:worker_restarts_total"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    model, environment = random_checkpoint("llama", True), faults.environment | SHORT_FREEZE
    # The cache holds 768 tokens.
    with Server(model, "--num-gpu-blocks-override", 48, env=environment) as server:
        yield server, faults


def held_stream(server, faults, **faults_to_come):
    faults.set(hold_at=30, **faults_to_come)
    stream = in_background(lambda: stream_over_http(server, **STORY))
    faults.wait_held()
    return stream


def statuses(server):
    return [server.http.get(route).status_code for route in ("/health", "/ready")]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_stream_outlives_its_worker_while_the_server_is_healthy_but_not_ready(rig, name):
    server, faults = rig
    undisturbed = stream_over_http(server, **STORY)
    restarts, resumed = server.metric(RESTARTS), server.metric("selfright:resumed_streams_total")
    stream = held_stream(server, faults, load="hold")
    server.worker.send_signal(signal.Signals[name])
    wait_until(lambda: server.metric(RESTARTS) > restarts)
    assert statuses(server) == [200, 503]
    newcomer = in_background(lambda: stream_over_http(server, **STORY))
    wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2)
    faults.set()
    assert stream.result(DEADLINE) == newcomer.result(DEADLINE) == undisturbed
    assert statuses(server) == [200, 200]
    assert server.metric(RESTARTS) == restarts + 1
    assert server.metric("selfright:resumed_streams_total") == resumed + 1


def test_a_suspended_host_is_not_a_frozen_worker(rig):
    server, faults = rig
    undisturbed, restarts = stream_over_http(server, **STORY), server.metric(RESTARTS)
    stream = held_stream(server, faults)
    front_end, worker = psutil.Process(server.process.pid), server.worker
    worker.suspend()
    time.sleep(0.4)  # the front end sees the counter's last value, and then no more
    front_end.suspend()
    time.sleep(2.5)
    front_end.resume()
    time.sleep(0.1)
    worker.resume()
    faults.set()
    assert stream.result(DEADLINE) == undisturbed
    assert server.metric(RESTARTS) == restarts


@pytest.mark.wide
def test_a_blamed_request_gets_an_error_that_says_so(rig):
    server, _ = rig
    ask = {"model": server.model, "prompt": poison("segfault")}
    response = server.http.post("/v1/completions", json=ask)
    assert response.status_code == 500
    assert re.search("crashed the worker twice.*SIGSEGV", response.json()["error"]["message"])
    with pytest.raises(AssertionError, match=r"'error'.*crashed the worker twice"):
        stream_over_http(server, **ask)
    assert stream_over_http(server, **STORY)[0].finish[0] == "length"


def test_requests_that_overfill_the_cache_all_finish_as_they_would_alone(rig):
    server, faults = rig
    preemptions = server.metric("vllm:num_preemptions_total")

    def ask(number):
        prompt = list(range(1000 + 20 * number, 1020 + 20 * number))
        return stream_over_http(server, prompt=prompt, max_tokens=100, seed=7, ignore_eos=True)

    faults.set(hold_at=0)
    with ThreadPoolExecutor(12) as pool:
        together = pool.map(ask, range(12))
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 12)
        too_long = {"model": server.model, "prompt": [5] * 800}
        refusal = server.http.post("/v1/completions", json=too_long)  # while nothing can run
        faults.set()
        assert list(together) == [ask(number) for number in range(12)]
    assert server.metric("vllm:num_preemptions_total") > preemptions
    assert refusal.status_code == 400
    assert "768" in refusal.text
    assert "800" in refusal.text


def test_chaos_changes_no_reply(rig):
    server, faults = rig
    chance = random.Random(20260)
    jobs = [
        {
            "prompt": f"Story {number}. " * chance.randint(1, 12),
            "max_tokens": chance.randint(30, 70),
            "seed": number,
            "temperature": chance.choice([0, 0.8, 1.2]),
            "n": 1 + number % 3,
            "logprobs": chance.choice([None, 0, 3]),
            "presence_penalty": chance.choice([0, 0.7]),
            "frequency_penalty": chance.choice([0, 0.4]),
            "repetition_penalty": chance.choice([1, 1.2]),
        }
        for number in range(6)
    ]
    for job in jobs[::2]:  # a stop string that spans tokens, from late in what the job writes
        text = stream_over_http(server, **job)[0].text
        job["stop"] = [text[len(text) * 3 // 4 :][:14], "never written"]
    undisturbed = [stream_over_http(server, **job) for job in jobs]
    assert all(replies[0].finish[0] == "stop" for replies in undisturbed[::2])
    restarts, resumed = server.metric(RESTARTS), server.metric("selfright:resumed_streams_total")
    calm = threading.Event()

    def keep_asking(job, expected):
        for finished in itertools.count():
            if calm.is_set():
                return finished
            assert stream_over_http(server, **job) == expected

    def strike(number):
        worker = server.worker
        with suppress(psutil.NoSuchProcess):
            worker.send_signal(number)
        wait_until(lambda: is_gone(worker))

    def wait_for_a_token():
        wait_until(lambda: statuses(server) == [200, 200])
        before = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > before)

    faults.set(step_seconds=0.02)
    signals = ([signal.SIGKILL] * 3 + [signal.SIGSTOP]) * fewer(3)
    chance.shuffle(signals)
    with ThreadPoolExecutor(len(jobs)) as pool:
        clients = [pool.submit(keep_asking, *pair) for pair in zip(jobs, undisturbed, strict=True)]
        try:
            for turn, number in enumerate(signals):
                if turn % 3 != 2:  # every third strike comes in the midst of a recovery
                    wait_for_a_token()
                time.sleep(chance.uniform(0, 0.4))
                strike(number)
        finally:
            calm.set()
            faults.set()
        assert all(client.result(DEADLINE) for client in clients)
    assert server.metric(RESTARTS) == restarts + len(signals)
    assert server.metric("selfright:resumed_streams_total") >= resumed + len(signals)


@pytest.mark.wide
def test_numa_affinity_and_huge_pages_are_optional(faults):
    strict = {"FORBID_CALLS": "1", "VLLM_CPU_OMP_THREADS_BIND": "0"}
    with Server(random_checkpoint("qwen3_5", True), env=faults.environment | strict) as server:
        assert (
            len(stream_over_http(server, prompt=[5], max_tokens=3, ignore_eos=True)[0].tokens) == 3
        )
    assert "Operation not permitted" in server.log  # so the filter was in force
    assert all(line.startswith("INFO ") for line in server.log.splitlines())


@pytest.mark.wide
def test_a_server_that_can_serve_no_request_says_so_and_exits(faults):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "1"}
    with Server(random_checkpoint("llama", True), env=environment) as server:
        faults.set(serve="exception")
        response = server.http.post("/v1/completions", json=STORY)
        assert (response.status_code, server.wait_exit(DEADLINE)) == (503, 1)
    assert "causal_conv has no kernel for this device" in last_five_lines(server.log)


@pytest.mark.wide
def test_a_server_whose_workers_keep_dying_exits_with_the_first_cause(faults, children_heed_sighup):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "2"}
    with Server(random_checkpoint("llama", True), env=environment) as server:
        stream = held_stream(server, faults, load="exit")
        server.worker.send_signal(signal.SIGHUP)
        with pytest.raises(AssertionError, match=r"'error'.*SIGHUP"):  # not a silent end
            stream.result(DEADLINE)
        assert server.wait_exit(DEADLINE) == 1
    ending = last_five_lines(server.log)
    assert "3 worker(s) in a row died" in ending
    assert re.search("The last death: .* exited with status 7 while loading weights", ending)
    assert re.search("The first cause: .* was killed by SIGHUP while running a step", ending)
