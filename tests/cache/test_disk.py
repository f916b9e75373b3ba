"""Prefixes on disk survive eviction and restarts, and whatever goes wrong costs only time."""

import os
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from selfright.cache import folder as folders
from selfright.cache import offloading
from tests.cache.support import flip, request, start


def entries(folder):
    return sorted(folder.glob("selfright-kv-1-*/*/*"))


def run_and_stop(client, *specs):
    replies = client.run(*specs)
    client.loop.close()
    return replies


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3", "qwen3_5"])
def test_a_prefix_survives_a_restart(family, tmp_path, monkeypatch):
    monkeypatch.setattr(offloading, "_BATCH_BYTES", 20_000)
    [cold] = run_and_stop(start(family, folder=tmp_path), request())
    client = start(family, folder=tmp_path, threads=2)
    warm, salted = client.run(request(), replace(request(cache_salt="other"), id=2))
    assert warm == cold and salted.cached_tokens == 0
    assert warm.cached_tokens >= (80 if family == "qwen3_5" else 96)


def test_an_evicted_prefix_comes_back(tmp_path):
    client = start(folder=tmp_path, num_gpu_blocks_override=9)
    [cold] = run_and_stop(client, request(1))
    client.run(request(2), request(3))
    [warm] = client.run(request(1))
    assert warm == cold and warm.cached_tokens == 96


@pytest.mark.parametrize(
    "change", [{"quantization": "int8"}, {"hf_overrides": {"rms_norm_eps": 0.1}}, {"resets": 1}]
)
def test_what_changes_a_bit_and_a_reset_find_nothing(tmp_path, change):
    first = start(folder=tmp_path)
    first.run(request())
    if "resets" in change:
        first.loop.reset_prefix_cache(1)
    first.loop.close()
    assert bool(entries(tmp_path)) == ("resets" not in change)
    assert start(folder=tmp_path, **change).run(request())[0].cached_tokens == 0


@pytest.mark.parametrize("damage", ["flipped", "cut short", "another's"])
def test_a_damaged_entry_is_computed_and_written_again(tmp_path, damage):
    [cold] = run_and_stop(start(folder=tmp_path), request())
    *_, fourth, _, _, first = sorted(entries(tmp_path), key=lambda path: path.stat().st_mtime_ns)
    sound = fourth.read_bytes()
    with fourth.open("r+b") as file:
        if damage == "flipped":
            flip(file.fileno(), 1000)
        elif damage == "cut short":
            file.truncate(1000)
        else:
            file.write(first.read_bytes())
    [again] = run_and_stop(start(folder=tmp_path), request())
    assert again == cold and again.cached_tokens == 48
    assert fourth.read_bytes() == sound


def test_the_folder_is_private_and_bounded_and_loses_the_oldest(tmp_path):
    options = {"folder": tmp_path, "kv_offloading_bytes": (bound := 200_000)}
    for seed in range(1, 6):
        run_and_stop(start(**options), request(seed))
        assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= bound
    assert not any(path.stat().st_mode & 0o77 for path in tmp_path.rglob("*"))
    replies = start(**options).run(request(1), request(5))
    assert [reply.cached_tokens for reply in replies] == [0, 96]


def test_a_folder_that_others_can_open_is_not_used(tmp_path, caplog):
    (root := tmp_path / f"selfright-kv-1-{os.getuid()}").mkdir()
    root.chmod(0o755)
    run_and_stop(start(folder=tmp_path), request())
    assert not entries(tmp_path) and "only this user can open" in caplog.text


def test_a_full_disk_is_told_of_once_and_fails_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folders.shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    replies = run_and_stop(start(folder=tmp_path), request(1), request(2))
    assert [reply.finish for reply in replies] == ["length"] * 2
    assert not entries(tmp_path) and caplog.text.count("are not being kept") == 1


@pytest.mark.parametrize("call", ["has", "read"])
def test_a_disk_that_hangs_holds_up_no_step_and_is_given_up_on(tmp_path, monkeypatch, call):
    [cold] = run_and_stop(start(folder=tmp_path), request(1))
    client, released = start(folder=tmp_path), threading.Event()
    client.submit(request(2))
    while not client.replies[2].tokens:
        client.step()
    monkeypatch.setattr(folders.Folder, call, lambda *_: released.wait(60) and None)
    monkeypatch.setattr(offloading, "_READ_SECONDS", 1)
    client.submit(request(1))
    client.run()
    released.set()
    assert client.finish_order == [2, 1]
    assert client.replies[1] == cold and client.replies[1].cached_tokens == 0
