"""The last five lines of a failed start say what happened, with the numbers, and what to do."""

import json
import os
import signal
import socket
import subprocess
import sys
from unittest.mock import patch

import httpx
import pytest

from selfright import LLM
from selfright.protocol.errors import ConfigError, EngineDeadError
from tests.faults.support import (
    DEADLINE,
    SHORT_FREEZE,
    last_five_lines,
    running_engine,
    tiny_config,
)
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.fake_host import fake_host, write_files
from tests.support.server import Server
from tests.support.wide import wide_only

MiB = 2**20


def ending_of(server):
    try:
        assert server.wait_exit() == 1
        assert "Serving" not in server.log
        return last_five_lines(server.log)
    finally:
        server.stop()


def refusal(faults, model, *flags, env=None):
    """The end of the log of a start that has to fail before any weight is read."""
    faults.set(load="exit")
    server = Server(model, "--skip-tokenizer-init", *flags, env=faults.environment | (env or {}))
    ending = ending_of(server)
    assert "about to inject" not in server.log
    assert "Traceback" not in server.log
    return ending


def test_a_taken_port_is_named(faults):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ending = refusal(faults, random_checkpoint("llama"), "--port", port)
    assert str(port) in ending
    assert "--port" in ending


def test_a_missing_shard_is_named(faults, tmp_path):
    folder = edited_copy(random_checkpoint("llama"), tmp_path / "model")
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (folder / "model.safetensors").rename(folder / shards[0])
    weight_map = {"model.embed_tokens.weight": shards[0], "model.norm.weight": shards[1]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    ending = refusal(faults, folder)
    assert shards[1] in ending
    assert "missing" in ending


def test_a_truncated_shard_is_named_with_its_size(faults, tmp_path):
    folder = edited_copy(random_checkpoint("llama"), tmp_path / "model")
    size = (folder / "model.safetensors").stat().st_size - 1000
    os.truncate(folder / "model.safetensors", size)
    ending = refusal(faults, folder)
    assert "model.safetensors" in ending
    assert str(size) in ending.replace(",", "")


def test_an_unknown_architecture_is_named(faults, tmp_path):
    unknown = {"architectures": ["AlbatrossForCausalLM"], "model_type": "albatross"}
    folder = edited_copy(random_checkpoint("llama"), tmp_path / "m", lambda c: c.update(unknown))
    ending = refusal(faults, folder)
    assert "AlbatrossForCausalLM" in ending
    assert "LlamaForCausalLM" in ending


@pytest.mark.parametrize("cgroup", [1, *wide_only(2)])
def test_weights_that_exceed_the_container(faults, tmp_path, smollm, cgroup):
    ending = refusal(faults, smollm, env=fake_host(tmp_path, cgroup, memory=200 * MiB))
    assert "200.0 MiB" in ending
    assert f"cgroup v{cgroup}" in ending
    assert "need" in ending


@pytest.mark.parametrize("cgroup", [*wide_only(1), 2])
@pytest.mark.wide
def test_a_cache_that_exceeds_the_container(faults, tmp_path, smollm, cgroup):
    host = fake_host(tmp_path, cgroup, memory=2048 * MiB)
    ending = refusal(faults, smollm, "--kv-cache-memory-bytes", "8G", env=host)
    assert "2.0 GiB" in ending
    assert f"cgroup v{cgroup}" in ending
    assert "--kv-cache-memory-bytes" in ending


def test_threads_follow_the_cpu_quota_and_one_line_says_why(tmp_path, engine_log):
    with running_engine(tiny_config(), fake_host(tmp_path, quota=2, cpus=64)) as engine:
        assert engine.settled.threads == 2
    [line] = [message for message in engine_log if "threads" in message]
    assert "quota of 2" in line
    assert "64 CPUs" in line


@pytest.mark.parametrize(
    ("kind", "cause", "advice"),
    [
        ("segfault", "was killed by SIGSEGV", "selfright doctor"),
        ("exit", "exited with status 7", "selfright doctor"),
        ("exception", "raised KernelMissingError", "selfright doctor"),
        ("refuse_memory", "raised MemoryError", "--quantization"),
    ],
)
@pytest.mark.wide(sample=2)
def test_a_worker_that_dies_while_loading_is_reported(faults, kind, cause, advice):
    faults.set(load=kind)
    with patch.dict(os.environ, faults.environment), pytest.raises(EngineDeadError) as raised:
        LLM(random_checkpoint("llama"), skip_tokenizer_init=True)
    ending = last_five_lines(str(raised.value))
    assert f"{cause} while loading weights, in operation layers.1.faulty" in ending
    assert advice in ending
    assert f"about to inject: {kind}" in str(raised.value)


def test_a_server_whose_warm_up_fails_is_never_healthy(faults):
    faults.set(run="hold")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(random_checkpoint("qwen3_5", True), "--port", port, env=faults.environment)
    try:
        faults.wait_held()
        health = httpx.get(f"http://127.0.0.1:{port}/health", timeout=DEADLINE, trust_env=False)
        assert health.status_code == 503
    finally:
        faults.set(run="exception")
        ending = ending_of(server)
    assert "raised KernelMissingError while warming up, in operation layers.1.faulty" in ending
    assert "causal_conv has no kernel for this device" in ending
    assert "KeyError: 'causal_conv'" in server.log


def test_a_warm_up_that_hangs_has_a_deadline(faults):
    faults.set(run="hang")
    with (
        pytest.raises(EngineDeadError, match=r"froze while warming up.*no progress for"),
        running_engine(tiny_config(), faults.environment | SHORT_FREEZE),
    ):
        pass


@pytest.mark.parametrize("cgroup", [1, 2])
@pytest.mark.wide(sample=1)
def test_an_out_of_memory_kill_is_called_one(faults, tmp_path, cgroup):
    events = "sys/fs/cgroup/" + ("memory.events" if cgroup == 2 else "memory/memory.oom_control")
    host = fake_host(tmp_path, cgroup, memory=1024 * MiB, quota=2)
    write_files(tmp_path, {events: "oom_kill 3"})
    faults.set(load="hold")
    server = Server(
        random_checkpoint("llama"), "--skip-tokenizer-init", env=faults.environment | host
    )
    try:
        faults.wait_held()
        write_files(tmp_path, {events: "oom_kill 4"})  # as the kernel does before it kills
        server.worker.send_signal(signal.SIGKILL)
    finally:
        ending = ending_of(server)
    assert "ran out of memory" in ending
    assert "while loading weights" in ending
    assert f"1.0 GiB, set by the container's cgroup v{cgroup}" in ending
    assert "--kv-cache-memory-bytes" in ending


@pytest.mark.parametrize("name", ["SELFRIGHT_FREEZE_TIMEOUT", "SELFRIGHT_MAX_RESTARTS"])
@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf"])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ConfigError, match=name), running_engine(tiny_config(), {name: value}):
        pass


def test_a_script_with_no_main_guard_runs_without_a_warning(tmp_path):
    """It is run from a folder whose files would shadow the worker's imports."""
    script = tmp_path / "script.py"
    script.write_text(
        "from selfright import LLM, SamplingParams\n"
        f"llm = LLM(model={str(random_checkpoint('opt'))!r}, skip_tokenizer_init=True)\n"
        "params = SamplingParams(max_tokens=5, ignore_eos=True)\n"
        "[output] = llm.generate({'prompt_token_ids': [5, 6]}, params, use_tqdm=False)\n"
        "print(len(output.outputs[0].token_ids))\n"
    )
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/numpy.py").write_text("raise SystemExit('a stray file ran')")
    done = subprocess.run(
        [sys.executable, "-W", "error", "-X", "dev", script],
        cwd=tmp_path / "checkpoint",
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert (done.returncode, done.stdout) == (0, "5\n"), done.stderr
    assert all(line.startswith("INFO ") for line in done.stderr.splitlines()), done.stderr
