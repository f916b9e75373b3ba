"""The attention-only families: faults that no setting can plant, and their published forms."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from selfright.models.blocks import Handover
from selfright.ops import record
from selfright.ops.matrices import Vector
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.weights.checkpoint import Checkpoint
from tests.models.support import EXACT, build, logprobs
from tests.support.checkpoints import edited_copy, random_checkpoint, reference
from tests.support.wide import wide_only


def errors(recipe, model=None):
    tokens, expected = reference(recipe)
    model = model or build(random_checkpoint(recipe), dtype="float32")
    return np.abs(logprobs(model, tokens) - expected)


@pytest.mark.parametrize(
    ("recipe", "tensor"),
    [
        ("gemma4", "layers.2.layer_scalar"),
        ("gemma4", "per_layer_projection_norm.weight"),
        ("gemma4", "layers.5.post_per_layer_input_norm.weight"),
        ("gemma4_moe", "router.scale"),
        ("gemma4_moe", "router.per_expert_scale"),
        ("glm4", "post_mlp_layernorm.weight"),
        ("olmo3", "k_norm.weight"),
        ("minimax_m2", "e_score_correction_bias"),
        ("mimo_v2", "attention_sink_bias"),
    ],
)
def test_a_wrong_vector_is_noticed(recipe, tensor, monkeypatch):
    stored = Checkpoint.vector

    def spoilt(checkpoint, name, size):
        vector = stored(checkpoint, name, size)
        return (
            vector.map(lambda v: v * np.linspace(1.3, 0.7, size, dtype=np.float32))
            if name.endswith(tensor)
            else vector
        )

    monkeypatch.setattr(Checkpoint, "vector", spoilt)
    assert errors(recipe).mean() > 10 * EXACT


def test_reading_the_wrong_layers_keys_is_noticed(monkeypatch):
    """The first layer of the kind, and not the last."""
    monkeypatch.setattr(Handover, "put", lambda self, *made: self._left.setdefault(None, made))
    assert errors("gemma4").mean() > 10 * EXACT


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        ("glm4", {"interleaved": False}),
        ("muse_glimmer", {"output_gate": None}),
        ("llama4", {"chunked": False}),
    ],
)
def test_a_wrong_form_of_attention_is_noticed(recipe, change):
    model = build(random_checkpoint(recipe), dtype="float32")
    model.layers[0] = replace(model.layers[0], mixer=replace(model.layers[0].mixer, **change))
    assert errors(recipe, model).mean() > 10 * EXACT


def test_layers_that_only_read_keys_multiply_only_the_rows_that_are_wanted():
    calls = record(build(random_checkpoint("gemma4")).forward).calls
    products = [call for call in calls if "linear" in call.name and ".layers." in call.place]
    assert {
        call.place.split(".")[3] for call in products if not call.operands[0].rows.selected
    } == {*"012"}


def test_weighing_llama_4s_experts_after_they_run_is_noticed():
    model = build(random_checkpoint("llama4"), dtype="float32")
    model.layers[1] = replace(model.layers[1], mlp=replace(model.layers[1].mlp, weigh_inputs=None))
    assert errors("llama4", model).mean() > 10 * EXACT


def test_muse_glimmer_refuses_a_prompts_own_embeddings():
    with pytest.raises(ConfigError, match="--enable-prompt-embeds"):
        build(random_checkpoint("muse_glimmer"), enable_prompt_embeds=True)


def test_olmo_3s_published_rope_scaling_stretches_only_the_full_layers(tmp_path):
    def publish(config):
        config["rope_scaling"] = config.pop("rope_parameters")["full_attention"]
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")

    folder = edited_copy(random_checkpoint("olmo3"), tmp_path / "model", publish)
    assert errors("olmo3", build(folder, dtype="float32")).max() < EXACT


def test_gemma_4_skips_its_towers_and_the_projections_of_keys_that_are_shared(tmp_path):
    from safetensors.torch import load_file, save_file

    folder = edited_copy(random_checkpoint("gemma4"), tmp_path / "model")
    tensors = load_file(random_checkpoint("gemma4") / "model.safetensors")
    spare = ["audio_tower.output_proj", "embed_audio.embedding_projection", "vision_tower.encoder"]
    spare += [
        f"language_model.layers.3.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm")
    ]
    some = tensors["model.language_model.norm.weight"]
    tensors |= {f"model.{name}.weight": some.clone() for name in spare}
    save_file(tensors, folder / "model.safetensors")
    assert errors("gemma4", build(folder, dtype="float32")).max() < EXACT


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4", {"vocab_size_per_layer_input": 500}, "vocab_size_per_layer_input is 500"),
        (
            "gemma4",
            {"num_kv_shared_layers": 5},
            "num_kv_shared_layers is 5: layer 1 has no earlier",
        ),
        ("gemma4_moe", {"top_k_experts": 9}, "top_k_experts is 9: only 8"),
        ("ministral3", {"text_config": {"model_type": "mistral4"}}, "model_type is 'mistral4'"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list is"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type is 'per_head'"),
        ("mimo_v2", {"add_full_attention_sink_bias": True}, "add_full_attention_sink_bias is True"),
        ("muse_glimmer", {"layer_rope_theta": [1000, 0]}, "layer_rope_theta is"),
    ],
)
def test_a_form_that_is_not_implemented_is_named(recipe, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        build(random_checkpoint(recipe), hf_overrides=overrides, load_format="dummy")


@pytest.mark.parametrize(
    "name",
    [
        "google--gemma-4-E2B-it",
        *wide_only("google--gemma-4-26B-A4B", "nvidia--Gemma-4-31B-IT-NVFP4"),
        *wide_only("meta-llama--Llama-4-Scout-17B-16E-Instruct", "meta-models--Muse-Glimmer-30B"),
        *wide_only("MiniMaxAI--MiniMax-M2.7", "XiaomiMiMo--MiMo-V2-Flash"),
    ],
)
def test_a_published_language_model_has_as_many_weights_as_in_transformers(shared_data, name):
    import torch
    import transformers

    file, floats = (
        shared_data / "configs" / "current" / f"{name}.json",
        {"quantization_config": None},
    )
    model = build(file, load_format="dummy", language_model_only=True, hf_overrides=floats)
    used = {each for call in record(model.forward).calls for each in call.weights()}
    # Those that no checkpoint stores bear the name of their block.
    stored = [
        each
        for each in used
        if not each.name.endswith(("v_norm", "qk_norm", "self_attn", "embed_tokens"))
    ]
    ours = sum(
        each.size if isinstance(each, Vector) else each.outputs * each.inputs for each in stored
    )

    config = json.loads(file.read_text())
    config.pop("quantization_config", None)
    kind = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        theirs = kind(kind.config_class(**config)).state_dict()
    skipped = "vision|audio|multi_modal" + ("|lm_head" if config.get("tie_word_embeddings") else "")
    assert ours == sum(each.numel() for key, each in theirs.items() if not re.search(skipped, key))
