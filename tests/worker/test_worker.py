"""The worker as a real process, spoken to over its socket."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from selfright.protocol.config import EngineConfig
from selfright.protocol.framing import FramedSocket, frame
from selfright.protocol.messages import (
    Abort,
    Failed,
    FromWorker,
    Loading,
    Ready,
    Start,
    Submit,
)
from selfright.protocol.progress import ProgressPage
from tests.support.checkpoints import random_checkpoint
from tests.support.server import wait_until
from tests.support.step_loop import sequence

LAUNCH = """
import sys, time
from selfright.worker.execution import images, runner
from selfright.worker.main import main
from selfright.worker.sampling import rules
from selfright.worker.start import startup
{fault}
main(int(sys.argv[1]), int(sys.argv[2]))
"""
NOTE_RELEASES = """
import pathlib, psutil
from selfright.backends.cpu.native import module
sys.modules["selfright.worker.main"].IDLE_SECONDS = 0.2
def noted(release=module.release_scratch, memory=psutil.Process().memory_info):
    before = memory().rss
    release()
    if memory().rss < before - 100_000:
        pathlib.Path({path!r}).touch()
module.release_scratch = noted
"""
SECOND_STEP_NEVER_ENDS = """
run = runner.Runner.run
def stuck(self, chunks):
    if chunks[0].sequence.id == 1 and chunks[0].sequence.output_length:
        time.sleep(600)
    return run(self, chunks)
runner.Runner.run = stuck
"""
ALWAYS_KEEP_WEIGHTS = """
from selfright.backends.cpu.disk_cache import DiskCache
keep = DiskCache.keep
DiskCache.keep = lambda self, matrices, seconds: keep(self, matrices, 60).join()
"""


class Worker:
    def __init__(self, ours, process, progress):
        self.socket, self.process, self.progress = ours, process, progress
        self._connection = FramedSocket(ours, FromWorker)
        self._messages = self._read()

    def _read(self):
        while messages := self._connection.receive(60):
            yield from messages

    def send(self, message):
        self._connection.send(message)

    def receive(self):
        return next(message for message in self._messages if not isinstance(message, Loading))

    def wait_for(self, phase):
        deadline = time.monotonic() + 60
        while self.progress.phase != phase:
            assert time.monotonic() < deadline, self.progress.phase
            time.sleep(0.02)


@contextmanager
def worker(fault="", family="llama", **options):
    ours, theirs = socket.socketpair()
    progress = ProgressPage.create()
    inherited = (theirs.fileno(), progress.fd)
    command = [sys.executable, "-c", LAUNCH.format(fault=fault), *map(str, inherited)]
    with ours, subprocess.Popen(command, pass_fds=inherited) as process:
        theirs.close()
        try:
            started = Worker(ours, process, progress)
            backend = os.environ.get("SELFRIGHT_BACKEND", "cpu")
            model = str(random_checkpoint(family))
            started.send(Start(EngineConfig(model=model, backend=backend, **options)))
            yield started
        finally:
            process.kill()
            progress.close()


def test_an_idle_worker_frees_its_scratch_and_keeps_its_bits(tmp_path, monkeypatch):
    def reply():
        w.send(Submit([sequence(1, range(1, 200), 1, logprobs=1)]))
        while not ((updates := w.receive().updates) and updates[-1].finish):
            pass
        return updates[-1].logprobs

    monkeypatch.setenv("SELFRIGHT_BACKEND", "cpu")
    with worker(NOTE_RELEASES.format(path=str(tmp_path / "released"))) as w:
        w.receive()
        first = reply()
        wait_until((tmp_path / "released").exists)
        assert reply() == first


def test_it_serves_aborts_rests_and_ends_with_its_socket():
    with worker() as w:
        ready = w.receive()
        assert isinstance(ready, Ready) and ready.vocab_size == 512
        w.process.send_signal(signal.SIGINT)

        w.send(Submit([sequence(0, range(1, 30), 1)]))  # the warm-up's own id and first page
        step = w.receive()
        assert [(u.id, u.cached_tokens, u.finish) for u in step.updates] == [(0, 0, "length")]
        assert step.stats.prefix_queries == 29

        w.socket.sendall(frame(Submit([sequence(1, [5], 250)])) + frame(Abort([1])))
        while (stats := w.receive().stats).running:
            pass
        assert (stats.waiting, stats.cache_usage) == (0, 0)

        w.wait_for("idle")
        time.sleep(0.2)
        threads = [psutil.Process(t.id) for t in psutil.Process(w.process.pid).threads()]
        before = [thread.num_ctx_switches() for thread in threads], w.progress.counter
        time.sleep(0.3)
        assert ([thread.num_ctx_switches() for thread in threads], w.progress.counter) == before
        assert w.progress.running == []

        w.socket.close()
        assert w.process.wait(10) == 0


def test_a_message_larger_than_the_socket_holds_is_read_during_a_step():
    with worker(SECOND_STEP_NEVER_ENDS) as w:
        w.receive()
        w.socket.settimeout(30)
        large = frame(Abort(list(range(100, 1_000_000))))
        w.socket.sendall(large + frame(Submit([sequence(1, [5], 3)])))  # to an idle worker
        assert [update.id for update in w.receive().updates] == [1]
        w.socket.sendall(large)
        assert (w.progress.phase, w.process.poll()) == ("running a step", None)


@pytest.mark.parametrize(
    ("target", "phase"), [("startup.load", "loading weights"), ("runner.Runner.run", "warming up")]
)
def test_it_ends_with_its_socket_in_the_middle_of_anything(target, phase):
    with worker(f"{target} = lambda *_: time.sleep(600)") as w:
        w.wait_for(phase)
        w.socket.close()
        assert w.process.wait(10) == 0


def test_an_exception_in_a_step_is_sent_whole_and_leaves_the_suspects_named():
    fault = (
        "run = runner.Runner.run\n"
        "runner.Runner.run = lambda self, chunks: 1 / 0 if chunks[1:] else run(self, chunks)"
    )
    with worker(fault) as w:
        assert isinstance(w.receive(), Ready)
        w.send(Submit([sequence(7, [1]), sequence(8, [2])]))
        failed = w.receive()
        assert failed.fault.type == "ZeroDivisionError" and "in step" in failed.fault.traceback
        assert w.process.wait(10) == 1
        assert (w.progress.phase, w.progress.running) == ("running a step", [7, 8])


@pytest.mark.parametrize("target", ["rules.Rules.draw", "images.ImageEncoder.encode"])
def test_it_is_not_ready_if_any_part_of_the_warm_up_fails(target):
    fault = f"{target} = lambda *_: 1 / 0"
    with worker(fault, family="qwen3_5") as w:
        failed = w.receive()
        assert isinstance(failed, Failed) and "division by zero" in failed.fault.message
        assert w.progress.phase == "warming up"


def test_a_cache_too_small_for_the_context_is_refused_before_loading():
    with worker(num_gpu_blocks_override=2, max_model_len=100) as w:
        fault = w.receive().fault
        assert fault.type == "ConfigError" and "--max-model-len 32" in fault.message
        assert w.progress.phase == "checking the model and memory"


def test_it_prints_why_converted_weights_are_not_kept(tmp_path, monkeypatch, capfd):
    (tmp_path / "taken").write_text("a file in the folder's place")
    monkeypatch.setenv("SELFRIGHT_CACHE_DIR", str(tmp_path / "taken"))
    monkeypatch.delenv("SELFRIGHT_CACHE_GB", raising=False)
    monkeypatch.setenv("SELFRIGHT_BACKEND", "cpu")
    with worker(ALWAYS_KEEP_WEIGHTS, quantization="int8") as running:
        assert isinstance(running.receive(), Ready)
    assert f"Converted weights are not kept in {tmp_path / 'taken'}" in capfd.readouterr().err
