"""The spellings and layouts that checkpoints come in, and the errors for those that cannot run."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from selfright.models.registry import context_limit, default_context
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.weights.checkpoint import Checkpoint
from tests.models.support import build, edit_tensors, logprobs
from tests.support.checkpoint_recipes import RECIPES
from tests.support.checkpoints import FAMILIES, edited_copy, random_checkpoint, reference
from tests.support.wide import fewer


def assert_same_logprobs(recipe, folder):
    tokens, _ = reference(recipe)
    expected = logprobs(build(random_checkpoint(recipe)), tokens)
    np.testing.assert_array_equal(logprobs(build(folder), tokens), expected)


def older_spelling(config):
    config["torch_dtype"] = config.pop("dtype")
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = 2
        rope = rope["full_attention"]
    config.pop("layer_types", None)
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    for key in {"rope_theta", "partial_rotary_factor"} & rope.keys():
        config[key] = rope.pop(key)
    kind = rope.pop("rope_type")
    older = {"type": "su" if kind == "longrope" else kind, **rope}
    config["rope_scaling"] = None if kind == "default" else older


@pytest.mark.parametrize(
    "recipe",
    [
        "llama",
        "llama_linear",
        "phi3_longrope",
        "gemma3",
        "qwen2",
        "qwen2_yarn",
        "qwen3_moe",
        "deepseek_v3",
    ],
)
def test_older_spellings_give_the_same_logprobs(recipe, tmp_path):
    folder = edited_copy(random_checkpoint(recipe), tmp_path / "model", older_spelling)
    assert_same_logprobs(recipe, folder)


def test_yarn_can_be_switched_on_by_an_override():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = random_checkpoint("qwen2")
    overrides = {"rope_scaling": {**yarn, "beta_fast": 4.0}}
    overridden = build(folder, hf_overrides=overrides).rope
    saved = build(random_checkpoint("qwen2_yarn")).rope
    np.testing.assert_array_equal(overridden.frequencies, saved.frequencies)
    assert overridden.scale == saved.scale


def test_the_model_type_stands_in_for_a_missing_architecture(tmp_path):
    folder = edited_copy(
        random_checkpoint("qwen3"), tmp_path / "m", lambda c: c.pop("architectures")
    )
    assert_same_logprobs("qwen3", folder)


@pytest.mark.parametrize(
    ("recipe", "prefix", "buffers"),
    [
        ("gpt2", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("opt_350m", "model.", ["decoder.version"]),
        ("llama_linear", "", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_published_tensor_names_load(recipe, prefix, buffers, tmp_path):
    def publish(tensors):
        for name in list(tensors):
            tensors[name.removeprefix(prefix)] = tensors.pop(name)
        tensors.update({name: np.ones(4, np.float32) for name in buffers})

    folder = edited_copy(random_checkpoint(recipe), tmp_path / "model")
    edit_tensors(folder, publish)
    assert_same_logprobs(recipe, folder)


@pytest.mark.parametrize(
    ("recipe", "renamed"),
    [
        ("nemotron_super", {"backbone.embeddings.": "backbone.embedding."}),
        (
            "qwen3_5",
            {"language_model.": "language_model." * 3, "visual.": "language_model.visual."},
        ),
    ],
)
def test_the_names_that_earlier_transformers_saved_load(recipe, renamed, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = edited_copy(random_checkpoint(recipe), tmp_path / "model")
    tensors = load_file(random_checkpoint(recipe) / "model.safetensors")
    for usual, saved in renamed.items():
        assert any(usual in name for name in tensors)
        tensors = {name.replace(usual, saved): each for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    assert_same_logprobs(recipe, folder)


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemmas_experts_load_one_by_one_as_quantisers_store_them(module, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = edited_copy(random_checkpoint("gemma4_moe"), tmp_path / "model")
    tensors = load_file(random_checkpoint("gemma4_moe") / "model.safetensors")
    layers = [name.partition("experts.")[0] for name in tensors if name.endswith("gate_up_proj")]
    assert layers
    for layer in layers:
        gates, ups = tensors.pop(f"{layer}experts.gate_up_proj").chunk(2, dim=1)
        stacks = {"gate": gates, "up": ups, "down": tensors.pop(f"{layer}experts.down_proj")}
        for kind, stack in stacks.items():
            for at, each in enumerate(stack):
                tensors[f"{layer}{module}.{at}.{kind}_proj.weight"] = each.clone()
    save_file(tensors, folder / "model.safetensors")
    assert_same_logprobs("gemma4_moe", folder)


@pytest.mark.parametrize(
    ("recipe", "drafting", "stray"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight", "model.layers.4.eh_proj.weight"),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight", "model.language_model.fc.weight"),
    ],
)
def test_drafting_layers_are_skipped_and_no_others(recipe, drafting, stray, tmp_path):
    """Published checkpoints have them, but transformers never saves them."""
    folder = edited_copy(random_checkpoint(recipe), tmp_path / "model")

    def add_shard(name):
        save_file({name: np.ones(4, np.float32)}, folder / f"{name}.safetensors")

    (folder / "model.safetensors").rename(folder / "main.safetensors")
    add_shard(drafting)
    assert_same_logprobs(recipe, folder)
    add_shard(stray)
    with pytest.raises(CheckpointError, match=f"1 tensor.*{stray}"):
        build(folder)


def test_a_tied_head_may_be_stored_too(tmp_path):
    table = "model.decoder.embed_tokens.weight"
    folder = edited_copy(random_checkpoint("opt"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors[table].copy()}))
    assert_same_logprobs("opt", folder)
    model = build(folder)
    assert model.head is model.embedding  # so it is loaded once


def test_a_stored_head_that_differs_is_used_whatever_the_config_says(tmp_path):
    def tie(config):
        config["tie_word_embeddings"] = True

    assert_same_logprobs("mistral", edited_copy(random_checkpoint("mistral"), tmp_path / "m", tie))


def test_a_stored_head_that_differs_in_one_row_is_used(tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.decoder.embed_tokens.weight"].copy()
        tensors["lm_head.weight"][301] += 1

    folder = edited_copy(random_checkpoint("opt"), tmp_path / "model")
    edit_tensors(folder, add_head)
    model = build(folder)
    assert model.head is not model.embedding


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(UP), UP),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight"),
        (lambda tensors: tensors.update({"model.extra": tensors[UP].copy()}), "model.extra"),
        (lambda tensors: tensors.update({UP: tensors[UP].T.copy()}), UP),
        (lambda tensors: tensors.update({"model.norm.weight": tensors[UP]}), "model.norm.weight"),
    ],
    ids=["missing", "missing head", "extra", "misshapen matrix", "misshapen vector"],
)
def test_a_wrong_tensor_is_named(edit, named, tmp_path):
    folder = edited_copy(random_checkpoint("llama_linear"), tmp_path / "model")
    edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=re.escape(named)):
        build(folder)


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("llama", {"architectures": ["Mamba"]}, r"\(Mamba\) is not supported.*LlamaForCausalLM"),
        (
            "llama",
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "rope_scaling.type is 'dynamic'.*default, linear, llama3, yarn, longrope",
        ),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "128"}, "hidden_size is '128': it must be a whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act is 'xielu'.*silu"),
        ("phi3_longrope", {"rope_scaling": {"type": "su", "long_factor": [1]}}, "hold 12 positive"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("gemma3", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "layer_types is"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "only 8 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func.*only "sigmoid"'),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5"),
        ("qwen3_5", {"text_config": {"head_dim": 1.5}}, "text_config.head_dim is 1.5"),
        ("qwen3_5", {"vision_config": {"deepstack_visual_indexes": [1]}}, "deep.*model-only"),
        *((name, {"is_causal": False}, "is_causal is False") for name in FAMILIES),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(recipe, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        build(random_checkpoint(recipe), hf_overrides=overrides)


def _paths(config, parents=()):
    for key, value in config.items():
        yield (*parents, key)
        if isinstance(value, dict):
            yield from _paths(value, (*parents, key))


@settings(max_examples=fewer(400))
@given(st.data())
def test_a_damaged_config_builds_or_gives_a_clear_error(tmp_path_factory, data):
    source = random_checkpoint(data.draw(st.sampled_from(list(RECIPES))))
    config = section = json.loads((source / "config.json").read_text())
    *parents, key = data.draw(st.sampled_from(list(_paths(config))))
    for parent in parents:
        section = section[parent]
    section[key] = data.draw(st.sampled_from([None, 0, -1, 1, 3, 1e308, 2**70, "x", [], [0], {}]))
    file = tmp_path_factory.getbasetemp() / "damaged.json"
    file.write_text(json.dumps(config))
    try:
        limit = default_context(Checkpoint(file, "dummy"))
        assert build(file, min(limit, 256), load_format="dummy").vocab_size > 0
    except CheckpointError as error:
        assert "config.json" in str(error)


@pytest.mark.parametrize("recipe", ["opt", "gpt2"])
def test_learned_positions_cannot_be_stretched(recipe):
    with pytest.raises(ConfigError, match=r"is 257.* only 256 positions"):
        build(random_checkpoint(recipe), max_model_len=257)


@pytest.mark.parametrize(
    ("recipe", "overrides", "limit", "default"),
    [
        ("llama", {}, 256, 256),
        ("llama_linear", {}, 768, 768),
        ("gemma3_multimodal", {}, 256, 256),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, 1024, 1024),
        ("deepseek_v3", {}, 256, 256),
        ("phi3_longrope", {}, 256, 64),
        ("gpt2", {}, 256, 256),
    ],
)
def test_context(recipe, overrides, limit, default):
    checkpoint = Checkpoint(random_checkpoint(recipe), hf_overrides=overrides)
    assert (context_limit(checkpoint), default_context(checkpoint)) == (limit, default)


def test_gemma_fills_in_what_its_multimodal_configs_leave_out(tmp_path):
    from transformers import Gemma3Config

    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    text |= {"num_hidden_layers": 12, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    sparse = tmp_path / "sparse.json"
    sparse.write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    Gemma3Config(text_config=text).to_json_file(tmp_path / "full.json", use_diff=False)

    def summary(file):
        model = build(file, load_format="dummy", language_model_only=True)
        mixers = [layer.mixer for layer in model.layers]
        return (
            context_limit(Checkpoint(file)),
            (model.vocab_size, model.eps, model.activation, model.head is model.embedding),
            [(mixer.spec, mixer.rope.frequencies.tolist()) for mixer in mixers],
        )

    assert summary(sparse) == summary(tmp_path / "full.json")


def test_language_model_only_skips_the_tower():
    assert build(random_checkpoint("qwen3_5")).vision is not None
    assert build(random_checkpoint("qwen3_5"), language_model_only=True).vision is None
