"""A key of config.json that no family reads is refused if it could change the results."""

import pytest

from selfright.protocol.errors import CheckpointError
from tests.models.support import build
from tests.support.checkpoints import BRIEF_FAMILIES, FAMILIES, edited_copy, random_checkpoint
from tests.support.wide import wide_only

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


def with_settings(recipe, settings, tmp_path):
    def edit(config):
        config.get("text_config", config).update(settings)

    return edited_copy(random_checkpoint(recipe), tmp_path / "model", edit)


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        *((family, "attention_temperature", 0.5) for family in FAMILIES + BRIEF_FAMILIES),
        ("llama", "sliding_window", 8),
        ("llama", "layer_types", ["sliding_attention", "full_attention"]),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "residual_multiplier", 0.2),
        ("llama", "per_layer_config", {"0": {"hidden_act": "gelu"}}),
        ("llama", "rope_interleaved", True),
        ("qwen3", "clip_qkv", 8.0),
        ("qwen3_moe", "routed_scaling_factor", 2.5),
        ("mixtral", "scoring_func", "sigmoid"),
        ("gpt2", "alibi", True),
        ("gemma4", "attn_logit_softcapping", 50.0),
        ("llama", "use_rope", False),
        ("llama", "rope_head_dim", 8),
        ("llama", "nope_layer_interval", 4),
        ("llama", "use_dynamic_ntk", True),
        ("llama", "num_loops", 2),
        ("llama", "attention_multiplier", 1.0),
        ("llama", "use_qk_norm", True),
        ("mixtral", "norm_topk_prob", False),
    ],
)
def test_it_is_named_and_can_be_overruled(recipe, key, value, tmp_path):
    folder = with_settings(recipe, {key: value}, tmp_path)
    with pytest.raises(CheckpointError, match=f'{key} is .*does not implement.*"{key}": null'):
        build(folder)
    assert build(folder, hf_overrides={key: None}).vocab_size == 512


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("llama", {"unsloth_fixed": True, "is_llama_config": True, "_attn_notes": "x"}),
        ("llama", {"attn_pdrop": 0.1, "router_aux_loss_coef": 0.01, "num_mtp_layers": 1}),
        ("llama", {"rope_interleaved": False, "sliding_window": None, "logit_cap": 0}),
        ("llama", {"layer_types": ["full_attention"] * 2, "moe_layer_freq": 2}),
        ("qwen3", {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 1}),
        ("llama", {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 1}),
        ("llama", {"sliding_window": 256, "logit_scale": 1, "neftune_noise_alpha": 5}),
        ("llama", {"mm_vision_select_layer": -2, "fuse_attention_qkv": True}),
        ("qwen2", {"attention_bias": True, "kv_dim": 32}),
        ("qwen3_moe", {"use_qk_norm": True, "routed_scaling_factor": 1.0}),  # Qwen3-Coder-480B
        *wide_only(("llama4_text", {"nope_layer_interval": 4})),
        ("nemotron_super", {"time_step_limit": [0.0, 1e308]}),
    ],
)
def test_one_that_changes_nothing_passes(recipe, settings, tmp_path):
    assert build(with_settings(recipe, OWN_CODE | settings, tmp_path)).vocab_size == 512


def test_another_name_for_a_key_passes_only_with_its_value(tmp_path):
    """As in NVIDIA's copy of GLM-5.2."""
    folder = edited_copy(
        random_checkpoint("glm_moe_dsa"),
        tmp_path / "model",
        lambda config: config.update(num_experts=config["n_routed_experts"]),
    )
    assert build(folder).vocab_size == 512
    with pytest.raises(CheckpointError, match="num_experts is 3"):
        build(folder, hf_overrides={"num_experts": 3})


def test_a_vague_one_is_refused_only_if_the_checkpoint_has_code_to_read_it(tmp_path, monkeypatch):
    warned = []
    monkeypatch.setattr("selfright.models.unread_settings._warn", warned.append)
    folder = with_settings("llama", {"learned_embeddings": True}, tmp_path)
    assert build(folder).vocab_size == 512
    assert warned == ["learned_embeddings"]
    with pytest.raises(CheckpointError, match="learned_embeddings is True"):
        build(folder, hf_overrides=OWN_CODE)
