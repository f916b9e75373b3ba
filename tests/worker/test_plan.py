"""What fits: the context and cache that are chosen, and refusals whose advice really works."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from selfright.backends.interface import Footprint
from selfright.protocol.config import EngineConfig, SpeculativeConfig
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.system.host import Limit
from selfright.weights.files.contents import content_digest
from selfright.worker.start.memory import Needs, fit, needs_of
from selfright.worker.start.plan import make_plan
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.fake_host import GiB, fake_host
from tests.support.wide import fewer

MiB = 2**20


def follow(advice, config):
    """Each config that a refusal suggests."""
    advice = advice.partition("To fit")[2]
    if advice.startswith(", drop"):
        config = replace(config, kv_cache_memory_bytes=None, num_gpu_blocks_override=None)
        advice = advice.partition(" and ")[2]
    for length in re.findall(r"--max-model-len (\d+)", advice):
        yield replace(config, max_model_len=int(length))
    for share in re.findall(r"--gpu-memory-utilization ([\d.]*\d)", advice):
        yield replace(config, gpu_memory_utilization=float(share))
    for size in re.findall(r"--kv-cache-memory-bytes (\d+)", advice):
        yield replace(config, kv_cache_memory_bytes=int(size), num_gpu_blocks_override=None)


@settings(max_examples=fewer(1000))
@given(
    weights=st.integers(1, 8000),
    page=st.sampled_from([4096, 655_360, 2_000_000]),
    state=st.sampled_from([0, 20 * MiB]),
    limit=st.integers(300, 16_000),
    context=st.sampled_from([100, 8192, 262_144]),
    named=st.booleans(),
    cache=st.sampled_from(
        [{}, {}, {"num_gpu_blocks_override": 48}, {"kv_cache_memory_bytes": 2 * GiB}]
    ),
)
def test_what_is_chosen_fits_and_advice_works(weights, page, state, limit, context, named, cache):
    needs = Needs(weights * MiB, 100 * MiB, page, state, 16)
    config = EngineConfig(model="m", max_model_len=context if named else None, **cache)
    memory = Limit(limit * MiB, "the test")
    try:
        fitted = fit(needs, config, context, memory)
    except ConfigError as error:
        assert "To fit" in str(error)
        for advised in follow(str(error), config):
            fit(needs, advised, advised.max_model_len or context, memory)
        return
    used = needs.fixed_bytes + fitted.pages * page + fitted.states * state
    assert used <= memory.value * (1 if cache else 0.9)
    assert 0 < fitted.context <= min(context, fitted.pages * 16)
    assert fitted.context == context or not named
    assert bool(fitted.states) == bool(state)


def test_the_default_cache_levels_off_but_holds_a_full_context():
    needs, roomy = Needs(GiB, 0, MiB, 0, 16), Limit(500 * GiB, "the test")
    assert fit(needs, EngineConfig(model="m"), 8192, roomy).pages == 4096
    assert fit(needs, EngineConfig(model="m"), 262_144, roomy).pages == 16_384


@pytest.fixture
def plan_in(monkeypatch, tmp_path):
    def plan(model, memory=None, quota=None, settled=None, **options):
        for name, value in fake_host(tmp_path / "host", memory=memory, quota=quota or 1).items():
            monkeypatch.setenv(name, value)
        backend = os.environ.get("SELFRIGHT_BACKEND", "cpu")
        return make_plan(EngineConfig(model=str(model), backend=backend, **options), settled)

    return plan


def test_threads_follow_the_quota_and_say_so(plan_in):
    plan = plan_in(random_checkpoint("llama"), quota=2)
    assert plan.settled.threads == 2
    assert sum("2 threads" in note and "quota of 2" in note for note in plan.notes) == 1


def test_the_cache_of_several_replicas_is_told_for_each(plan_in):
    plan = plan_in(random_checkpoint("llama"), data_parallel_size=2, num_gpu_blocks_override=16)
    assert any("for 256 tokens a replica" in note for note in plan.notes)


def test_a_long_context_is_fitted_to_a_small_container(plan_in, shared_data):
    config = shared_data / "configs" / "Qwen--Qwen3.5-0.8B.json"
    assert plan_in(config, 32 * GiB, load_format="dummy").settled.max_model_len == 262_144
    plan = plan_in(config, 3 * GiB, load_format="dummy")
    assert 1024 <= plan.settled.max_model_len == plan.target.context < 262_144
    assert plan.needs.total(plan.settled.max_model_len) <= 0.9 * 3 * GiB
    assert any("fitted to memory" in note for note in plan.notes)


def test_weights_that_do_not_fit_are_refused_with_what_would(plan_in, shared_data):
    config = shared_data / "configs" / "Qwen--Qwen2.5-7B-Instruct.json"
    plan = plan_in(config, 7 * GiB, load_format="dummy")
    assert plan.settled is None
    assert "limit is 7.0 GiB" in plan.refusal and "cgroup v2" in plan.refusal
    assert "--quantization int4" in plan.refusal and "--quantization int8" not in plan.refusal
    assert plan_in(config, 7 * GiB, load_format="dummy", quantization="int4").settled


def test_ranks_and_replicas_share_the_hosts_threads_and_memory(plan_in, shared_data):
    def plan(memory=64 * GiB, **options):
        config = shared_data / "configs" / "Qwen--Qwen3-0.6B.json"
        return plan_in(config, memory, quota=8, load_format="dummy", max_model_len=4096, **options)

    one = plan()
    split = plan(tensor_parallel_size=2, pipeline_parallel_size=2)
    copies = plan(data_parallel_size=4)
    assert [each.settled.threads for each in (one, split, copies)] == [8, 2, 2]
    assert plan(data_parallel_size=4, threads=3).settled.threads == 3
    assert split.needs.page_bytes == pytest.approx(one.needs.page_bytes, rel=0.001)
    assert copies.needs.page_bytes == 4 * one.needs.page_bytes
    assert copies.needs.weight_bytes == 4 * one.needs.weight_bytes
    # The tied embeddings are in the first stage and in the last.
    assert 1 <= split.needs.weight_bytes / one.needs.weight_bytes < 1.4

    settled = plan(4 * GiB).settled
    assert plan(4 * GiB, data_parallel_size=2, settled=settled).settled == settled
    crowded = plan(4 * GiB, data_parallel_size=4, settled=settled)
    assert crowded.settled is None and "in 4 ranks" in crowded.refusal


def test_a_gpu_holds_one_rank_and_its_cache_takes_all_the_room():
    config = EngineConfig(model="m", backend="cuda", tensor_parallel_size=2)
    shard = Footprint(10 * GiB, GiB, MiB, 0)
    needs = needs_of(config, [shard], [shard], slots=8)
    used = needs.fixed_bytes + fit(needs, config, 8192, Limit(80 * GiB, "the GPU")).pages * MiB
    assert needs.weight_bytes == 10 * GiB
    assert 72 * GiB - MiB < used <= 72 * GiB


def test_a_context_past_the_models_needs_consent(plan_in):
    folder = random_checkpoint("llama")
    with pytest.raises(ConfigError, match="VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        plan_in(folder, max_model_len=9999)
    plan = plan_in(folder, max_model_len=9999, allow_long_max_model_len=True)
    assert plan.settled.max_model_len == 9999


def test_a_replacement_takes_what_was_settled_unless_the_weights_changed(plan_in, tmp_path):
    folder = edited_copy(random_checkpoint("llama"), tmp_path / "model")
    settled = plan_in(folder, num_gpu_blocks_override=5).settled
    again = plan_in(folder, memory=MiB, quota=3, settled=settled)
    assert (again.settled, again.target.context) == (settled, 80)
    files, config = again.checkpoint.weight_files, again.checkpoint.config
    known = replace(settled, contents=content_digest(files, config))
    weights = next(folder.glob("*.safetensors"))
    os.utime(weights, (0, 0))
    assert content_digest(files, config) is None
    with pytest.raises(CheckpointError, match="changed since"):
        plan_in(folder, settled=settled)  # with no digest, a copy cannot be told from a change
    assert plan_in(folder, settled=known).settled == known
    stored = weights.read_bytes()
    weights.write_bytes(stored[:-1] + bytes([stored[-1] ^ 1]))
    with pytest.raises(CheckpointError, match="changed since"):
        plan_in(folder, settled=known)


def test_a_draft_model_with_another_vocabulary_is_refused(plan_in):
    draft = SpeculativeConfig(method="draft_model", model=str(random_checkpoint("llama")))
    with pytest.raises(ConfigError, match="same tokenizer"):
        plan_in(random_checkpoint("llama", tokenizer=True), speculative=draft)
