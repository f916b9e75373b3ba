import fcntl
import logging
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from selfright.backends.cpu import disk_cache
from selfright.backends.cpu.disk_cache import DiskCache
from selfright.ops.matrices import Dense
from selfright.protocol.errors import ConfigError
from tests.backends.cpu.support import ISAS, assert_same_bits, matrix, normal, product
from tests.support.checkpoints import random_checkpoint
from tests.support.step_loop import start_loop

REPOSITORY = Path(__file__).parents[3]
SLOW = 1.5
MATRICES = {"first": [b"panels" * 7, b"", b"side list"], "second": [bytes(range(64))]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SELFRIGHT_CACHE_GB", raising=False)
    return tmp_path / "cache"


def start(matrices=MATRICES, fingerprint="model", variant="layout", seconds=SLOW):
    """Loads as a back end does. Returns the keys that were on disk, with the right bytes."""
    cache, found = DiskCache.open(fingerprint, variant), []
    for key, parts in matrices.items():
        buffers = []

        def allocate(sizes, buffers=buffers):
            buffers.extend(bytearray(size) for size in sizes)
            return buffers

        if cache.read(key, allocate):
            assert buffers == [bytes(part) for part in parts]
            found.append(key)
    if writer := cache.keep(matrices, seconds):
        writer.join()
    return found


def test_a_slow_conversion_is_found_at_the_next_start_and_not_written_again(folder):
    matrices = {**MATRICES, "large": [np.arange(700_001, dtype=np.float32).data]}
    assert start(matrices) == []
    (file,) = folder.iterdir()
    with file.open("rb") as first:
        assert start(matrices) == list(matrices)
        assert os.path.samestat(os.fstat(first.fileno()), file.stat())


def test_a_quick_conversion_is_not_kept(folder):
    start(seconds=0.9)
    assert not folder.exists()


def test_nothing_is_kept_without_a_fingerprint_or_with_a_bound_of_zero(monkeypatch):
    assert DiskCache.open(None, "layout") is None
    monkeypatch.setenv("SELFRIGHT_CACHE_GB", "0")
    assert DiskCache.open("model", "layout") is None


def test_another_checkpoint_layout_or_version_misses(monkeypatch):
    start()
    assert start(fingerprint="other") == start(variant="other") == []
    monkeypatch.setattr(disk_cache, "__version__", "next")
    assert start() == []


def test_another_checkpoints_file_under_this_name_is_not_used(folder):
    start(fingerprint="other")
    (other,) = folder.iterdir()
    start()
    (own,) = set(folder.iterdir()) - {other}
    other.replace(own)
    assert start() == []


def test_damage_to_any_byte_is_noticed_and_repaired(folder):
    start()
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:at] for at in range(0, len(whole), 5)), whole + b"\0"]:
        file.write_bytes(damaged)
        assert start(seconds=0) != list(MATRICES)
        assert file.read_bytes() == whole


def test_buffers_of_the_wrong_size_are_a_miss():
    start()
    assert not DiskCache.open("model", "layout").read("second", lambda sizes: [bytearray(63)])


def test_the_least_recently_used_file_goes_first(folder, monkeypatch):
    matrices = {"only": [bytes(100_000)]}
    monkeypatch.setenv("SELFRIGHT_CACHE_GB", str(250_000 / 2**30))
    start(matrices, "old")
    start(matrices, "new")
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    (folder / "notes.txt").write_text("not ours")
    assert start(matrices, "old")
    start(matrices, "newest")
    start({"only": [bytes(300_000)]}, "too large to evict anything for")
    assert [bool(start(matrices, name, seconds=0)) for name in ("old", "new", "newest")] == [
        True,
        False,
        True,
    ]
    assert len(list(folder.iterdir())) == 3


def test_a_full_cache_deletes_only_what_it_wrote(folder, monkeypatch):
    matrices = {"only": [bytes(100_000)]}
    monkeypatch.setenv("SELFRIGHT_CACHE_GB", str(150_000 / 2**30))
    start(matrices, "old")
    (old,) = folder.iterdir()
    for name in ("detector.weights", "a" * 32 + ".weights", "download.weights-partial"):
        (folder / name).write_bytes(bytes(200_000))
    for name in ("backup.weights", "b" * 32 + ".weights"):
        shutil.copy(old, folder / name)
    (folder / ("c" * 32 + ".weights")).mkdir()
    (folder / "tmp12345678.weights-partial").symlink_to("detector.weights")
    os.mkfifo(folder / ("d" * 32 + ".weights"))
    users = set(folder.iterdir()) - {old}
    for file in users:
        os.utime(file, (0, 0))
    start(matrices, "new")
    assert start(matrices, "new") and not old.exists()
    assert users < set(folder.iterdir())


def test_a_script_that_ends_at_once_leaves_an_entry_for_the_next(folder):
    script = f"""
import os, time
from selfright.backends.cpu import disk_cache
from tests.support.step_loop import start_loop
disk_cache.WORTH_KEEPING_SECONDS, rename = 0, os.replace
os.replace = lambda *paths: (time.sleep(0.5), rename(*paths))
start_loop({str(random_checkpoint("llama"))!r}, quantization="int8")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=REPOSITORY)
    (entry,) = folder.iterdir()
    with entry.open("rb") as first:
        subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=REPOSITORY)
        assert os.path.samestat(os.fstat(first.fileno()), entry.stat())
    assert list(folder.iterdir()) == [entry] and entry.suffix == ".weights"


def test_two_fine_tunes_whose_files_bear_one_time_share_no_entry(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "WORTH_KEEPING_SECONDS", 0)
    for number, name in enumerate(("first", "second", "second")):
        weights = tmp_path / name / "model.safetensors"
        if not weights.exists():
            shutil.copytree(random_checkpoint("llama"), weights.parent)
            data = bytearray(weights.read_bytes())
            data[-2000] ^= number
            weights.write_bytes(data)
            os.utime(weights, (1, 1))
        start_loop(weights.parent, quantization="int8")
    assert len(list(folder.iterdir())) == 2


def test_keep_does_not_wait_for_the_disk_and_shows_no_half_written_file(monkeypatch):
    written, release, rename = threading.Event(), threading.Event(), os.replace
    monkeypatch.setattr(os, "replace", lambda *a: (written.set(), release.wait(60), rename(*a)))
    cache = DiskCache.open("model", "layout")
    cache.read("first", list)
    writer = cache.keep(MATRICES, SLOW)
    assert written.wait(60)
    assert start(seconds=0) == []
    release.set()
    writer.join()
    assert start() == list(MATRICES)


def test_a_dead_writers_file_is_removed_and_a_live_ones_is_left(folder):
    folder.mkdir()
    dead, live = folder / "tmp_a_dead_.weights-partial", folder / "tmp_a_live_.weights-partial"
    dead.touch()
    with live.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        start()
    assert live.exists()
    assert not dead.exists()


def test_a_folder_that_cannot_be_made_is_harmless(folder, caplog):
    folder.write_text("a file in the folder's place stops root too")
    logger = logging.getLogger(disk_cache.__name__)
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        assert start() == start() == []
    logger.removeHandler(caplog.handler)
    assert {record.levelname for record in caplog.records} == {"INFO"}
    assert str(folder) in caplog.text


def test_a_nearly_full_disk_is_left_alone(folder, monkeypatch):
    usage = shutil.disk_usage(folder.parent)._replace(free=2**29)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    start()
    assert list(folder.iterdir()) == []


def test_a_write_that_fails_half_way_leaves_nothing(folder):
    script = f"""
import resource
from selfright.backends.cpu.disk_cache import DiskCache
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
cache = DiskCache.open("model", "layout")
cache.read("large", list)
cache.keep({{"large": [bytes(3 << 20)]}}, {SLOW}).join()
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("bound", ["lots", "-1", "nan", "inf", "1e300"])
def test_a_bad_bound_is_named(bound, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_CACHE_GB", bound)
    with pytest.raises(ConfigError, match="SELFRIGHT_CACHE_GB"):
        DiskCache.open("model", "layout")


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_restarted_back_end_reads_no_matrix_and_gives_the_same_bits(
    quantization, folder, monkeypatch
):
    monkeypatch.setattr(disk_cache, "WORTH_KEEPING_SECONDS", 0)
    weights, x, reads = matrix(70, 130, Dense("bfloat16"), reorder=True), normal(3, 130), []
    counted = replace(weights, read=lambda *outputs: reads.append(1) or weights.read(*outputs))
    expected = product(ISAS[0], weights, x, quantization=quantization)
    assert not folder.exists()

    def start_reads_the_checkpoint():
        reads.clear()
        actual = product(ISAS[0], counted, x, quantization=quantization, fingerprint="model")
        assert_same_bits(actual, expected)
        return bool(reads)

    assert start_reads_the_checkpoint()
    assert not start_reads_the_checkpoint()
    (file,) = folder.iterdir()
    with file.open("r+b") as damaged:
        damaged.write(b"\xff" * 16)
    assert start_reads_the_checkpoint()
    assert not start_reads_the_checkpoint()
