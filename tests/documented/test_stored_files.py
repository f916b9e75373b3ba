"""Files in version 1 of their formats, as the release 5b8cb82 wrote them, still serve.

A batch job that generates is resumed in tests/batch.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from selfright.backends.cpu import disk_cache
from selfright.backends.cpu.disk_cache import DiskCache

VERSION_1 = Path(__file__).parent / "version_1"
MATRICES = {"first": [b"panels" * 7, b"", b"side list"], "second": [bytes(range(64))]}


def test_a_pooling_job_that_was_cut_in_its_third_row_resumes(tmp_path):
    target = Path(shutil.copy(VERSION_1 / "pooling_half_done.jsonl", tmp_path))
    whole_rows = target.read_text().splitlines()[:2]
    command = [
        *(sys.executable, "-m", "selfright", "run-batch", "sentence-transformers/all-MiniLM-L6-v2"),
        *("-i", VERSION_1 / "pooling_requests.jsonl", "-o", target),
        *("--pooler-config", '{"pooling_type": "CLS", "use_activation": false}'),
        *("--hf-overrides", '{"is_matryoshka": true}'),
    ]
    subprocess.run(command, check=True, timeout=200)
    rows = target.read_text().splitlines()
    assert rows[:2] == whole_rows
    # As that release finished it. The ids hash the pooling options, with their names.
    embedded, ranked = (json.loads(row)["response"] for row in rows[2:])
    assert embedded["request_id"] == "3c8ed883bee637df4a9ae6cc7b58e2f9"
    assert ranked["request_id"] == "c28e3d21a922fecc1f2d5229464ea359"
    embedding = embedded["body"]["data"][0]["embedding"]
    assert embedding == pytest.approx([-0.5327, 0.2089, 0.6071, -0.4005], abs=0.02)


@pytest.fixture
def old_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SELFRIGHT_CACHE_GB", raising=False)
    [file] = VERSION_1.glob("*.weights")
    return Path(shutil.copy(file, tmp_path))


def read(cache, key):
    buffers = []

    def allocate(sizes):
        buffers.extend(bytearray(size) for size in sizes)
        return buffers

    return buffers if cache.read(key, allocate) else None


def test_cached_weights_are_read_by_the_build_that_they_name(old_weights, monkeypatch):
    monkeypatch.setattr(disk_cache, "__version__", "0.1.0")
    cache = DiskCache.open("model", "layout")
    assert {key: read(cache, key) for key in MATRICES} == MATRICES


def test_another_build_makes_its_own_weights_and_frees_the_old_ones_room(old_weights, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_CACHE_GB", str(old_weights.stat().st_size / 2**30))
    cache = DiskCache.open("model", "another layout")
    assert read(cache, "first") is None
    cache.keep(MATRICES, seconds_converting=5).join()
    assert read(DiskCache.open("model", "another layout"), "first") == MATRICES["first"]
    assert not old_weights.exists()
