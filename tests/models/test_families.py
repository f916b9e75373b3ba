"""Every family against transformers in float32, past its window and its original rope length."""

import json
from dataclasses import replace

import numpy as np
import pytest

from selfright import LLM, SamplingParams
from selfright.models.registry import build_model
from selfright.protocol.config import EngineConfig
from selfright.weights.checkpoint import Checkpoint
from tests.models.support import (
    EXACT,
    ROUNDED,
    build,
    logprobs,
    of_next_tokens,
    reported,
    transformers_logprobs,
    transformers_model,
    with_few_layers_of_experts,
)
from tests.support.checkpoint_recipes import ORIGINAL_LENGTH, RECIPES, WINDOW
from tests.support.checkpoints import (
    BRIEF_FAMILIES,
    FAMILIES,
    edited_copy,
    random_checkpoint,
    reference,
)

MIXTRAL, GPT_OSS = "mistralai--Mixtral-8x7B-v0.1", "openai--gpt-oss-20b"


@pytest.mark.parametrize("prefill", [None, 3], ids=["prefill", "decode"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_float32_matches(recipe, prefill):
    tokens, expected = reference(recipe)
    assert len(tokens) > 2 * max(WINDOW, ORIGINAL_LENGTH)
    assert 2.5 < expected.std(axis=1).mean() < 3.5, "too even a model hides a wrong formula"
    model = build(random_checkpoint(recipe), dtype="float32")
    assert np.abs(logprobs(model, tokens, prefill) - expected).max() < EXACT


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.wide(sample=4)
def test_the_default_precision_matches_through_the_engine(family):
    """Over several texts: in one, a few experts that rounding swaps can decide the mean."""
    folder, first = random_checkpoint(family), reference(family)[0].tolist()
    texts = [first, *np.random.default_rng(0).integers(7, 512, (3, len(first))).tolist()]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0, detokenize=False)
    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 50, "max_num_seqs": 4}
    with LLM(folder, **options) as llm:
        outputs = llm.generate([{"prompt_token_ids": t} for t in texts], params, use_tqdm=False)
    model = transformers_model(folder)
    errors = [
        actual - of_next_tokens(transformers_logprobs(model, tokens[:-1]), tokens)
        for tokens, actual in map(reported, outputs)
    ]
    assert np.abs(errors).mean() < ROUNDED


@pytest.mark.parametrize("family", BRIEF_FAMILIES)
def test_the_default_precision_matches(family):
    tokens, expected = reference(family)
    actual = logprobs(build(random_checkpoint(family)), tokens, exact=False)
    assert np.abs(actual - expected).mean() < ROUNDED


def test_long_rope_takes_its_short_factors_in_a_short_context():
    folder = random_checkpoint("phi3_longrope")
    with np.load(folder / "reference.npz") as saved:
        expected = saved["short"]
        tokens = saved["tokens"][: len(expected)]

    def error(max_model_len):
        model = build(folder, max_model_len, dtype="float32")
        return np.abs(logprobs(model, tokens) - expected).max()

    assert error(ORIGINAL_LENGTH) < EXACT
    assert error(ORIGINAL_LENGTH + 1) > 1  # the limit decides, however short the text


def _set(path, value):
    def edit(config):
        *parents, key = path.split(".")
        for parent in parents:
            config = config[parent]
        assert config[key] != value
        config[key] = value

    return edit


@pytest.mark.parametrize(
    ("recipe", "key", "wrong"),
    [
        ("llama", "rope_parameters.rope_theta", 5500.0),
        ("llama", "rope_parameters.high_freq_factor", 3.0),
        ("llama_linear", "rope_parameters.factor", 3.1),
        ("mistral", "sliding_window", WINDOW + 1),
        ("phi3", "sliding_window", WINDOW - 1),
        ("phi3_longrope", "max_position_embeddings", 300),
        ("gemma3", "sliding_window", WINDOW + 1),
        ("gemma3", "query_pre_attn_scalar", 48),
        ("gemma3", "rope_parameters.sliding_attention.rope_theta", 550.0),
        ("gemma3_multimodal", "text_config.rope_parameters.full_attention.factor", 1.0),
        ("qwen2", "sliding_window", WINDOW + 1),
        ("qwen2_yarn", "rope_parameters.beta_fast", 32.0),
        ("qwen3", "rope_parameters.rope_theta", 5500.0),
        ("qwen3_moe", "num_experts_per_tok", 2),
        ("qwen3_moe_stacked", "norm_topk_prob", True),
        ("deepseek_v3", "topk_group", 3),
        ("deepseek_v3", "routed_scaling_factor", 1.4),
        ("deepseek_v3", "rope_interleave", False),
        ("deepseek_v3", "rope_parameters.mscale_all_dim", 1.0),
        ("qwen3_5", "text_config.rope_parameters.partial_rotary_factor", 0.25),
        ("qwen3_5_moe", "text_config.num_experts_per_tok", 4),
        ("granite", "embedding_multiplier", 3.3),
        ("granite", "attention_multiplier", 0.16),
        ("granite", "residual_multiplier", 0.44),
        ("granite", "logits_scaling", 1.0),
        ("granite", "rms_norm_eps", 0.1),
        ("smollm3", "no_rope_layers", [1, 1, 1]),
        ("smollm3", "sliding_window", WINDOW + 1),
        ("mixtral", "num_experts_per_tok", 2),
        ("mixtral_stacked", "sliding_window", WINDOW + 1),
        ("gpt_oss", "swiglu_limit", 1.7),
        ("gpt_oss", "swiglu_alpha", 1.702),
        ("gpt_oss", "sliding_window", WINDOW + 1),
        ("gpt_oss", "rope_parameters.truncate", True),
        ("opt", "activation_function", "gelu"),
        ("opt_350m", "num_attention_heads", 2),
        ("gpt2", "scale_attn_by_inverse_layer_idx", False),
        *((name, *each) for name, recipe in RECIPES.items() for each in recipe.wrong.items()),
    ],
)
def test_a_wrong_setting_is_noticed(recipe, key, wrong, tmp_path):
    tokens, expected = reference(recipe)
    folder = edited_copy(random_checkpoint(recipe), tmp_path / "model", _set(key, wrong))
    error = np.abs(logprobs(build(folder, dtype="float32"), tokens) - expected)
    assert error.mean() > 10 * EXACT


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [("smollm3", ["no_rope_layers", "layer_types"]), ("gpt_oss", ["layer_types"])],
)
def test_lists_of_layers_that_a_config_leaves_out_follow_from_the_rest(recipe, keys):
    tokens, expected = reference(recipe)
    model = build(random_checkpoint(recipe), dtype="float32", hf_overrides=dict.fromkeys(keys))
    assert np.abs(logprobs(model, tokens) - expected).max() < EXACT


@pytest.mark.parametrize(
    "tensor", ["sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias", "o_proj.bias"]
)
def test_a_gpt_oss_tensor_in_the_wrong_order_is_noticed(tensor, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = edited_copy(random_checkpoint("gpt_oss"), tmp_path / "model")
    tensors = load_file(random_checkpoint("gpt_oss") / "model.safetensors")
    wrong = {name: each.roll(1, 0) for name, each in tensors.items() if name.endswith(tensor)}
    save_file(tensors | wrong, folder / "model.safetensors")
    tokens, expected = reference("gpt_oss")
    assert np.abs(logprobs(build(folder, dtype="float32"), tokens) - expected).mean() > 10 * EXACT


def test_a_wrong_decay_is_noticed():
    tokens, expected = reference("qwen3_5")
    model = build(random_checkpoint("qwen3_5"), dtype="float32")
    mixer = model.layers[0].mixer
    mixer.rule = replace(mixer.rule, a_log=mixer.rule.a_log.map(lambda a_log: a_log + 0.1))
    assert np.abs(logprobs(model, tokens) - expected).mean() > 10 * EXACT


def test_deepseek_in_fp8_matches_its_decoded_weights(tmp_path):
    """Its kv_b_proj is the one quantised matrix that a model must take apart."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    source, block = random_checkpoint("deepseek_v3"), 32
    decoded = {name: t.float() for name, t in load_file(source / "model.safetensors").items()}
    stored = dict(decoded)
    for name in [name for name in decoded if "_proj" in name]:
        weight = decoded[name]
        scales = (1 + torch.rand([-(-side // block) for side in weight.shape])) / 200
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        decoded[name] = stored[name].float() * spread
    folder = edited_copy(source, tmp_path / "model")
    save_file(decoded, folder / "model.safetensors", metadata={"format": "pt"})
    tokens, _ = reference("deepseek_v3")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = transformers_logprobs(theirs, tokens)

    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    folder = edited_copy(source, tmp_path / "fp8", lambda c: c.update(quantization_config=fp8))
    save_file(stored, folder / "model.safetensors")
    assert np.abs(logprobs(build(folder, dtype="float32"), tokens, 150) - expected).max() < EXACT
    assert np.abs(logprobs(build(folder), tokens, 150, exact=False) - expected).mean() < ROUNDED


def test_every_published_config_builds_with_as_many_weights_as_transformers_has(
    shared_data, tmp_path
):
    import torch
    import transformers

    class Counting(Checkpoint):
        weights = 0

        def matrix(self, name, outputs, inputs, transposed=False):
            self.weights += outputs * inputs
            return super().matrix(name, outputs, inputs, transposed)

        def vector(self, name, size):
            self.weights += 0 if "correction_bias" in name else size  # not a parameter of theirs
            return super().vector(name, size)

    files = sorted((shared_data / "configs").glob("*.json"))
    assert len(files) >= 7
    files += [shared_data / "configs" / "current" / f"{name}.json" for name in (MIXTRAL, GPT_OSS)]
    for published in files:
        file = with_few_layers_of_experts(published, tmp_path)
        checkpoint = Counting(file, "dummy", {"quantization_config": None})
        build_model(checkpoint, EngineConfig(model=str(file)), 2048)
        config = json.loads(file.read_text())
        kind = getattr(transformers, config["architectures"][0])
        with torch.device("meta"):
            theirs = kind(kind.config_class(**config))
        assert checkpoint.weights == theirs.num_parameters(), file.name
