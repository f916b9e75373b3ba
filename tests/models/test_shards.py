"""The shards of every family, run together on threads, against the whole model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from selfright.backends import create_backend
from selfright.backends.interface import BackendOptions
from selfright.parallel.sharding import shard_model
from selfright.protocol.errors import ConfigError
from tests.models.support import build, edit_tensors, logprobs
from tests.support.checkpoint_recipes import RECIPES
from tests.support.checkpoints import edited_copy, random_checkpoint, reference
from tests.support.thread_ranks import shards, thread_groups


def split_logprobs(folder, tokens, ranks):
    models = [build(folder, shard=shard, dtype="float32") for shard in ranks]

    def run(model, group):
        return logprobs(model, tokens, len(tokens) - 3, group=group)

    with ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(run, models, thread_groups(ranks)))
    [leader] = [rank for rank, shard in enumerate(ranks) if shard.leads]
    return results[leader]


def weight_bytes(model):
    backend = create_backend("cpu", BackendOptions())
    backend.record(model.forward, 1, 1)
    return backend.footprint().weight_bytes


@pytest.mark.parametrize(
    "form",
    [{"tensor": 4}, {"tensor": 2, "pipeline": 2, "experts": True}],
    ids=["more ranks than key heads", "all forms at once"],
)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.wide(sample=37)
def test_shards_match_transformers(recipe, form):
    tokens, expected = reference(recipe)
    actual = split_logprobs(random_checkpoint(recipe), tokens, shards(**form))
    assert np.abs(actual - expected).max() < 0.001


@pytest.mark.parametrize("form", ["tensor", "pipeline"])
@pytest.mark.parametrize("recipe", ["granite", "smollm3", "mixtral", "gpt_oss"])
def test_two_ranks_match_transformers(recipe, form):
    tokens, expected = reference(recipe)
    actual = split_logprobs(random_checkpoint(recipe), tokens, shards(**{form: 2}))
    assert np.abs(actual - expected).max() < 0.001


@pytest.mark.parametrize("recipe", ["gemma3", "deepseek_v3", "qwen3_5_moe"])
def test_a_pipeline_changes_no_bit(recipe):
    folder, (tokens, _) = random_checkpoint(recipe), reference(recipe)
    whole = logprobs(build(folder, dtype="float32"), tokens)
    np.testing.assert_array_equal(split_logprobs(folder, tokens, shards(pipeline=3)), whole)


def test_act_order_shards_match_and_stay_quantised(tmp_path):
    random = np.random.default_rng(0)

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            outputs, inputs = tensors.pop(name).shape
            parts = {
                "qweight": random.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32),
                "qzeros": np.full((inputs // 32, outputs // 8), 0x77777777, np.int32),
                "scales": random.uniform(0.01, 0.03, (inputs // 32, outputs)).astype(np.float16),
                "g_idx": random.permutation(inputs).astype(np.int32) // 32,
            }
            tensors.update({name.replace("weight", part): t for part, t in parts.items()})

    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    source = random_checkpoint("llama_linear")
    folder = edited_copy(source, tmp_path / "m", lambda c: c.update(quantization_config=gptq))
    edit_tensors(folder, quantise)
    tokens, _ = reference("llama_linear")
    whole = build(folder, dtype="float32")
    actual = split_logprobs(folder, tokens, shards(tensor=2))
    assert np.abs(actual - logprobs(whole, tokens)).max() < 0.001
    assert weight_bytes(build(folder, shard=shards(tensor=2)[1])) < 0.55 * weight_bytes(whole)


@pytest.mark.parametrize(
    ("name", "form", "overrides"),
    [
        ("meta-llama--Llama-3.2-1B-Instruct", {"tensor": 8}, {}),  # with a tied head
        ("Qwen--Qwen3.5-0.8B", {"tensor": 2}, {}),
        ("Qwen--Qwen2.5-7B-Instruct", {"tensor": 2, "pipeline": 2}, {}),
        ("Qwen--Qwen3-30B-A3B-FP8", {"tensor": 4}, {"num_hidden_layers": 2}),
        ("deepseek-ai--DeepSeek-V3", {"tensor": 8, "experts": True}, {"num_hidden_layers": 4}),
    ],
)
def test_each_rank_holds_only_its_share(shared_data, name, form, overrides):
    file = shared_data / "configs" / f"{name}.json"
    whole = build(file, load_format="dummy", hf_overrides=overrides)
    ranks = shards(**form)
    for shard in (ranks[0], ranks[-1]):
        share = weight_bytes(shard_model(whole, shard)) * len(ranks) / weight_bytes(whole)
        assert 0.95 < share < 1.06


def test_only_the_leader_holds_the_vision_tower():
    models = [build(random_checkpoint("qwen3_5"), shard=each) for each in shards(2, 2)]
    assert [model.vision is not None for model in models] == [False, False, True, False]


@pytest.mark.parametrize(
    ("name", "form", "message"),
    [
        ("Qwen--Qwen2.5-7B-Instruct", {"tensor": 8}, r"28 attention heads.* do are 1, 2, 4\."),
        ("Qwen--Qwen2.5-7B-Instruct", {"tensor": 7}, r"4 key-value heads.* do are 1, 2, 4\."),
        ("facebook--opt-125m", {"tensor": 5}, r"do are 1, 2, 3, 4, 6, 12\."),
        ("Qwen--Qwen3.5-0.8B", {"tensor": 3}, r"16 DeltaNet value heads.* do are 1, 2, 4, 8\."),
        ("facebook--opt-125m", {"pipeline": 13}, "Any size from 1 to 12"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(
    shared_data, name, form, message
):
    with pytest.raises(ConfigError, match=message):
        build(shared_data / "configs" / f"{name}.json", 256, shards(**form)[0], load_format="dummy")
