"""Recurrent and sparse families: faults that no setting can plant, spellings and refusals."""

import math

import numpy as np
import pytest

from selfright.models.blocks import Handover, RMSNorm
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from tests.models.support import build, logprobs, transformers_logprobs, transformers_model
from tests.models.test_mechanisms import EXACT, errors
from tests.support.checkpoints import edited_copy, random_checkpoint, reference


def overridden(recipe, **overrides):
    return build(random_checkpoint(recipe), dtype="float32", hf_overrides=overrides)


@pytest.mark.parametrize(
    ("recipe", "tensor"),
    [
        ("lfm2", "conv.conv.weight"),
        ("lfm2_moe", "conv.conv.bias"),
        ("lfm2_moe", "expert_bias"),
        ("lfm3", "post_operator_norm.weight"),
        *(("nemotron_super", name) for name in ("A_log", "dt_bias", ".D", "conv1d.bias")),
        ("nemotron_super", "mixer.norm.weight"),
        ("deepseek_v32", "indexer.k_norm.bias"),
    ],
)
def test_a_vector_in_the_wrong_order_is_noticed(recipe, tensor, monkeypatch):
    stored = Checkpoint.vector

    def spoilt(checkpoint, name, size):
        vector = stored(checkpoint, name, size)
        return vector.map(lambda values: np.roll(values, 1)) if name.endswith(tensor) else vector

    monkeypatch.setattr(Checkpoint, "vector", spoilt)
    assert errors(recipe).mean() > 10 * EXACT


def test_normalising_mambas_groups_together_is_noticed():
    model = overridden("nemotron_super")
    mixer = model.layers[0].mixer
    mixer.norm = RMSNorm(mixer.norm.weight, mixer.norm.eps)
    assert errors("nemotron_super", model).mean() > 10 * EXACT


def test_sharing_the_wrong_indexer_is_noticed():
    model = overridden("glm_moe_dsa")
    model.layers[1].mixer.selected = Handover()  # so that the layers after it get the first one's
    assert errors("glm_moe_dsa", model).mean() > 10 * EXACT


def test_dense_attention_is_right_only_up_to_index_topk():
    wrong = errors("deepseek_v32", overridden("deepseek_v32", index_topk=160))
    assert wrong[:40].max() < EXACT < wrong[40:].max(axis=1).min()


def test_a_sigmoid_output_gate_matches_transformers_with_that_activation():
    """transformers reads the key only for Qwen 4, and hands it to the same norm."""
    theirs, (tokens, _) = transformers_model(random_checkpoint("qwen3_8")), reference("qwen3_8")
    for layer in theirs.model.layers[::2]:
        layer.linear_attn.norm.activation = "sigmoid"
    actual = logprobs(overridden("qwen3_8", output_gate_type="sigmoid"), tokens)
    assert np.abs(actual - transformers_logprobs(theirs, tokens)).max() < EXACT


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1]}),
        ("lfm2", {"block_ff_dim": 256, "block_auto_adjust_ff_dim": False}),
        (
            "granite_hybrid",
            {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"},
        ),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FFSS"}),
        ("glm_moe_dsa", {"indexer_types": None, "index_skip_topk_offset": 2}),
    ],
)
def test_another_published_spelling_gives_the_same_model(recipe, overrides):
    assert errors(recipe, overridden(recipe, **overrides)).max() < EXACT


def test_kimi_loads_under_its_published_names(tmp_path):
    from safetensors.torch import load_file, save_file

    source, name = random_checkpoint("kimi_k25"), "KimiK25ForConditionalGeneration"
    folder = edited_copy(source, tmp_path / "model", lambda c: c.update(architectures=[name]))
    tensors = load_file(source / "model.safetensors")
    renamed = {key.replace("model.blocks", "model.layers"): each for key, each in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    assert errors("kimi_k25", build(folder, dtype="float32")).max() < EXACT


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("qwen3_8", "output_gate_type", "relu"),
        ("lfm2", "block_use_swiglu", False),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("nemotron_super", "time_step_limit", [0.1, math.inf]),
        ("nemotron_super", "hybrid_override_pattern", "MEE*M"),
        ("nemotron_super", "num_hidden_layers", 4),
        ("nemotron_super", "n_groups", 3),
        ("granite_hybrid", "mamba_d_head", 16),
        ("granite_hybrid", "position_embedding_type", "alibi"),
        ("deepseek_v32", "index_head_dim", 8),
        ("glm_moe_dsa", "indexer_types", ["shared"] * 4),
    ],
)
def test_a_form_that_is_not_implemented_is_named(recipe, key, value):
    with pytest.raises(CheckpointError, match=f"config.json, {key} is"):
        overridden(recipe, **{key: value})
