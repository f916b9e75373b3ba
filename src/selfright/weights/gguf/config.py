"""Turns a GGUF file's metadata into the config.json and generation_config.json it came from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import damaged
from selfright.weights.gguf.file import GgufFile, GgufTensor, Strings
from selfright.weights.gguf.layout import GgufLayout

# Tensors that hold settings, which go into the config.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
}
# These may be lists, most of them with an entry for each layer.
_LISTS = (
    *("feed_forward_length", "attention.head_count_kv", "attention.sliding_window_pattern"),
    *("attention.rope_pattern", "attention.indexer.types"),
)
_ROPE_SCALING = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file names one end token, where a generation config lists several. These end a turn too.
_TURN_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<end_of_turn>", "<|end_of_turn|>", "<|EOT|>", "<|eot|>", "<|eom|>"),
    *("<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "[EOS]", "[e~["),
}
CONTROL_TOKEN, USER_DEFINED_TOKEN = 3, 4  # in tokenizer.ggml.token_type


def find_layout(file: GgufFile, layouts: Iterable[GgufLayout]) -> GgufLayout:
    name = file.need("general.architecture", str)
    known: dict[str, list[GgufLayout]] = {}
    for layout in layouts:
        for architecture in (layout.architecture, *layout.other_architectures):
            known.setdefault(architecture, []).append(layout)
    # Mixtral's files call themselves llama.
    has_experts = bool(file.get(f"{name}.expert_count", int))
    by_experts = {"expert_count" in layout.settings: layout for layout in known.get(name, ())}
    if found := by_experts.get(has_experts) or by_experts.get(True):
        return found
    raise CheckpointError(
        f"{file.path} has the architecture {name!r}{' with experts' if by_experts else ''}, and "
        f"Selfright reads GGUF files of {', '.join(sorted(known))}. "
        "Use the model's safetensors checkpoint."
    )


def model_config(
    file: GgufFile, tensors: Mapping[str, GgufTensor], layout: GgufLayout
) -> dict[str, Any]:
    family = file.need("general.architecture", str)
    config = _numbers(file, family, {**_SETTINGS, **layout.settings})
    hidden = file.need(f"{family}.embedding_length", int)
    heads = file.need(f"{family}.attention.head_count", int)
    if not 0 < heads <= hidden or "token_embd.weight" not in tensors:
        raise damaged(file.path, "it lacks attention heads, or the tensor token_embd.weight")
    head_dim = file.get(f"{family}.attention.key_length", int) or hidden // heads
    turned = file.get(f"{family}.rope.dimension_count", int) or head_dim
    config |= {
        "model_type": layout.model_type,
        "head_dim": head_dim,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in tensors),
        "rope_scaling": _rope_scaling(file, family, tensors),
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", int),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id", int),
        "_tensors": tensors,
    }
    if turned != head_dim:
        config["partial_rotary_factor"] = turned / head_dim
    if (sections := file.get(f"{family}.rope.dimension_sections", np.ndarray)) is not None:
        shares = {"mrope_section": sections[:3].tolist()}
        config["rope_scaling"] = (config["rope_scaling"] or {}) | shares
    if file.get(f"{family}.attention.causal", bool) is False:
        config["is_causal"] = False
    if growth := _numbers(file, family, {"attention.temperature_scale": "llama_4_scaling_beta"}):
        config["rope_scaling"] = (config["rope_scaling"] or {}) | growth
    try:
        if drafting := file.get(f"{family}.nextn_predict_layers", int):  # they come last
            config["num_hidden_layers"] -= drafting
        config |= layout.implied(config)
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise damaged(file.path, f"its settings are not those of {family} ({error!r})") from None
    return {key: value for key, value in config.items() if not key.startswith("_")}


def generation_config(file: GgufFile) -> dict[str, Any]:
    config = _numbers(file, "general.sampling", _SAMPLING)
    if file.metadata.get("general.sampling.temp") == 0:  # here, a zero is a setting
        config["temperature"] = 0.0
    if (banned := file.get("tokenizer.ggml.suppress_tokens", np.ndarray)) is not None:
        config["suppress_tokens"] = banned.tolist()
    ends = [file.get(f"tokenizer.ggml.{end}_token_id", int) for end in ("eos", "eot", "eom")]
    tokens = file.get("tokenizer.ggml.tokens", Strings)
    kinds = file.get("tokenizer.ggml.token_type", np.ndarray)
    if tokens is not None and kinds is not None:
        is_whole = np.isin(kinds[: len(tokens)], (CONTROL_TOKEN, USER_DEFINED_TOKEN))
        whole = {tokens[token]: token for token in np.flatnonzero(is_whole).tolist()}
        if "<|message|>" in whole:  # a turn of Harmony or Muse has several, and these end each
            whole = {text: whole[text] for text in whole if text not in ("<|end|>", "<|eom|>")}
        ends += [token for text, token in whole.items() if text in _TURN_ENDS]
    if ends := [token for token in dict.fromkeys(ends) if token is not None]:
        config["eos_token_id"] = ends
    return config


def _rope_scaling(
    file: GgufFile, family: str, tensors: Mapping[str, GgufTensor]
) -> dict[str, Any] | None:
    scaling = _numbers(file, family, _ROPE_SCALING)
    if file.get(f"{family}.rope.scaling.yarn_truncate", bool) is False:
        scaling["truncate"] = False
    always, short, long = (_floats(tensors[n]) if n in tensors else None for n in ROPE_TENSORS)
    if always:
        # Llama 3's scaling arrives as a divisor for each frequency, which long-rope can express.
        return {
            "rope_type": "longrope",
            "short_factor": always,
            "long_factor": always,
            "attention_factor": 1.0,
        }
    if short or long:
        scaling |= _numbers(file, family, {"rope.scaling.attn_factor": "attention_factor"})
        return scaling | {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    # The converter stores attn_factor, which nothing reads, under the same key as attention_factor.
    # Configs that have it set it to one over YaRN's gain.
    gain = 1 + 0.1 * math.log(max(scaling.get("factor", 1), 1))
    if math.isclose(scaling.get("attention_factor", 0) * gain, 1, rel_tol=1e-3):
        del scaling["attention_factor"]
    kind = file.get(f"{family}.rope.scaling.type", str) or "linear"
    return scaling | {"rope_type": kind} if kind != "none" and "factor" in scaling else None


def _numbers(file: GgufFile, prefix: str, names: dict[str, str]) -> dict[str, Any]:
    """The numbers under these keys, by their new names. A zero means that it is not set."""
    numbers: dict[str, Any] = {}
    for key, name in names.items():
        value = file.metadata.get(f"{prefix}.{key}", 0)
        if isinstance(value, np.ndarray) and key in _LISTS:
            value = (value.astype(int) if value.dtype == bool else value).tolist()
        elif not isinstance(value, int | float):
            raise damaged(file.path, f"its {prefix}.{key} is not a number")
        if value:
            # The shortest decimal that has this float32's value: 0.95, not 0.949999988.
            numbers[name] = float(f"{value:.7g}") if isinstance(value, float) else value
    return numbers


def _floats(tensor: GgufTensor) -> list[float]:
    return [float(value) for value in tensor.matrix().decode(0, 1)[0]]
