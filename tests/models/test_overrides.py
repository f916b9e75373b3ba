"""An override has the effect that writing it into the config has in transformers, or is refused."""

import json

import numpy as np
import pytest

from selfright.protocol.errors import ConfigError
from selfright.weights.checkpoint import Checkpoint
from selfright.weights.hub.resolution import resolve
from tests.models.support import (
    build,
    logprobs,
    transformers_logprobs,
    transformers_model,
    with_few_layers_of_experts,
)
from tests.support.checkpoints import edited_copy, random_checkpoint, reference

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_theta": 77.0}
ROPE, TEXT_ROPE = ["rope_parameters"], ["text_config", "rope_parameters"]


@pytest.mark.parametrize(
    ("recipe", "overrides", "place", "written"),
    [
        ("llama", THETA, ROPE, THETA),
        ("qwen2_yarn", {"rope_parameters": THETA}, ROPE, THETA),
        ("qwen2_yarn", {"rope_scaling": {"factor": 2.0}}, ROPE, {"factor": 2.0}),
        ("qwen2_yarn", {"rope_scaling": None}, ROPE, {"rope_type": "default"}),
        ("qwen3_5", {"text_config": {"rope_parameters": YARN}}, TEXT_ROPE, YARN),
        ("qwen3_5", {"rope_scaling": YARN}, TEXT_ROPE, YARN),
        ("qwen3_5", THETA, TEXT_ROPE, THETA),
        ("qwen3_5", {"rms_norm_eps": 0.1}, ["text_config"], {"rms_norm_eps": 0.1}),
        ("qwen3_5_text", {"text_config": {"rope_parameters": YARN}}, ROPE, YARN),
        ("gemma3", THETA, [*ROPE, "full_attention"], THETA),
        ("gemma3", {"rope_local_base_freq": 77.0}, [*ROPE, "sliding_attention"], THETA),
    ],
)
def test_an_override_wins_and_is_merged_into_the_rest(recipe, overrides, place, written, tmp_path):
    def write(config):
        for key in place:
            config = config[key]
        config.update(written)

    tokens, before = (part[:48] for part in reference(recipe))
    edited = edited_copy(random_checkpoint(recipe), tmp_path / "model", write)
    expected = transformers_logprobs(transformers_model(edited), tokens)
    assert np.abs(expected - before).max() > 0.05
    model = build(random_checkpoint(recipe), hf_overrides=overrides)
    np.testing.assert_allclose(logprobs(model, tokens), expected, atol=0.001)


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("llama", {"rope_thetta": 1e6}, "'rope_thetta'.*Did you mean 'rope_theta'"),
        ("qwen3_5", {"text_config": {"rms_norm_epsilon": 1}}, "Did you mean 'rms_norm_eps'"),
        ("qwen3_5", {"vision_config": {"zzz": 1}}, "'vision_config.zzz'"),
        ("llama", {"rope_parameters.rope_theta": 1}, "nest one object"),
        ("llama", {"zzz": 1}, "'zzz'.*Leave it out"),
        ("llama", {"rope_type": "yarn"}, "Did you mean 'rope_parameters.rope_type'"),
        ("qwen2_yarn", {"factor": 2.0}, "Did you mean 'rope_parameters.factor'"),
        ("qwen3_5", {"depth": 1}, "Did you mean 'vision_config.depth'"),
        ("qwen3_5", {"vision_config": {"rms_norm_eps": 1}}, "'vision_config.rms_norm_eps'"),
        ("gpt2", THETA, "'rope_theta', which is not in this model's config"),
        ("llama", {"n_layer": 1}, "'n_layer'"),
        ("qwen2", {"rope_scaling": {"factor": 4.0}}, "no effect on an unscaled rope"),
    ],
)
def test_an_override_that_would_have_no_effect_is_refused(recipe, overrides, message):
    with pytest.raises(ConfigError, match=message):
        build(random_checkpoint(recipe), hf_overrides=overrides)


def test_a_key_of_another_file_is_no_override():
    with pytest.raises(ConfigError, match="'max_seq_length'"):
        build(resolve("sentence-transformers/all-MiniLM-L6-v2"), hf_overrides={"max_seq_length": 9})


def test_restating_a_published_config_changes_nothing(shared_data, tmp_path):
    files = sorted((shared_data / "configs").glob("*.json"))
    assert files
    for published in files:
        file = with_few_layers_of_experts(published, tmp_path)
        config = json.loads(file.read_text())
        plain = build(file, load_format="dummy")
        restated = build(file, load_format="dummy", hf_overrides=config)
        assert restated.vocab_size == plain.vocab_size
        if hasattr(plain, "rope"):
            np.testing.assert_array_equal(restated.rope.frequencies, plain.rope.frequencies)


def test_an_overridden_end_token_counts_beside_the_generation_configs():
    folder = random_checkpoint("llama")
    assert Checkpoint(folder, hf_overrides={"eos_token_id": 9}).end_tokens == [2, 9]
