"""A mixture of experts that exceeds the memory limit runs from a mapped file."""

from pathlib import Path

import pytest

from selfright.backends.cpu.weights import WeightStore
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.worker.start.memory import SHORTEST_CONTEXT
from selfright.worker.start.plan import make_plan
from selfright.worker.start.startup import load
from tests.support.checkpoints import random_checkpoint
from tests.support.fake_host import fake_host
from tests.support.step_loop import Client, sequence


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SELFRIGHT_CACHE_GB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def squeezed(cache, tmp_path, monkeypatch):
    """Gives a config, its plan on a large host, and from then on room for half of its experts."""

    def squeeze(recipe="qwen3_moe", **options):
        options |= {"threads": 2, "speculative": None, "gpu_memory_utilization": 1.0}
        config = EngineConfig(model=str(random_checkpoint(recipe)), backend="cpu", **options)
        roomy = make_plan(config)
        limit = roomy.needs.total(SHORTEST_CONTEXT) - max(roomy.needs.expert_bytes // 2, 1)
        (host,) = fake_host(tmp_path / "host", memory=limit).items()
        monkeypatch.setenv(*host)
        return config, roomy

    return squeeze


def replies(plan):
    asked = (sequence(id, range(7, 30 + id), logprobs=2) for id in range(3))
    found = Client(load(plan)).run(*asked)
    assert [len(reply.logprobs) for reply in found] == [8, 8, 8]
    return found


@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": "gpt_oss", "quantization": "int4"}, {"load_format": "dummy"}],
    ids=str,
)
def test_mapped_experts_give_the_same_bits_and_the_log_says_so(options, squeezed, cache):
    config, roomy = squeezed(**options)
    plan = make_plan(config)
    assert not roomy.settled.map_experts
    assert plan.needs.weight_bytes == roomy.needs.weight_bytes - roomy.needs.expert_bytes
    assert any("do not fit in memory" in note and "slow" in note for note in plan.notes)
    assert replies(plan) == replies(roomy)
    assert str(cache) in Path("/proc/self/maps").read_text()
    assert len(list(cache.iterdir())) == (config.load_format != "dummy")


def test_a_replacement_maps_the_same_file_and_rebuilds_a_damaged_one(squeezed, cache, monkeypatch):
    config, _ = squeezed()
    first = make_plan(config)
    expected, converted, convert = replies(first), [], WeightStore._convert

    def counted(store, matrix, *more):
        converted.append(matrix.name)
        convert(store, matrix, *more)

    def replacement_converts_experts():
        converted.clear()
        assert replies(make_plan(config, first.settled)) == expected
        return any(".experts." in name for name in converted)

    monkeypatch.setattr(WeightStore, "_convert", counted)
    assert not replacement_converts_experts()
    (file,) = cache.iterdir()
    with file.open("r+b") as damaged:
        damaged.seek(file.stat().st_size // 2)
        damaged.write(b"\xff" * 16)
    assert replacement_converts_experts()
    assert not replacement_converts_experts()


def test_a_cache_without_room_is_named(squeezed, monkeypatch):
    config, _ = squeezed()
    plan = make_plan(config)
    monkeypatch.setenv("SELFRIGHT_CACHE_GB", "0.0001")
    assert "could run slowly" in (refusal := make_plan(config).refusal)
    assert "SELFRIGHT_CACHE_GB allows only" in refusal
    with pytest.raises(ConfigError, match=r"cannot be kept on disk.*SELFRIGHT_CACHE_GB"):
        load(plan)


def test_a_dense_model_and_several_replicas_are_still_refused(squeezed):
    for options in ({"recipe": "llama"}, {"data_parallel_size": 2}):
        refusal = make_plan(squeezed(**options)[0]).refusal
        assert "This model needs" in refusal
        assert "experts" not in refusal
