"""A key of config.json that no family reads is refused if it could change the results."""

import pytest

from selfright.protocol.errors import CheckpointError
from tests.models.support import build
from tests.support.checkpoints import BRIEF_FAMILIES, FAMILIES, edited_copy, random_checkpoint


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
    ],
    ids=["notes", "training", "switched off", "no such layer", "the family's own"],
)
def test_one_that_changes_nothing_passes(recipe, settings, tmp_path):
    assert build(with_settings(recipe, settings, tmp_path)).vocab_size == 512
