"""The names of tensors and settings that several families' GGUF files share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from selfright.ops.matrices import Matrix
from selfright.weights.gguf.layout import StoredLayer
from selfright.weights.gguf.restoring import joined

_STILL = 1e20  # a frequency with a divisor above this stands still


def in_layers(names: Mapping[str, str], body: str = "model") -> dict[str, str]:
    return {f"{body}.layers.*.{ours}": f"blk.*.{theirs}" for ours, theirs in names.items()}


def mlp_names(
    module: str, suffix: str = "", names: Iterable[str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    kinds = zip(names, ("gate", "up", "down"), strict=True)
    return in_layers({f"{module}.{name}": f"ffn_{kind}{suffix}" for name, kind in kinds})


def numbered_expert_names(module: str) -> dict[str, str]:
    """As Mixtral names them."""
    experts = mlp_names(f"{module}.experts", "_exps", ("w1", "w3", "w2"))
    return experts | in_layers({f"{module}.gate": "ffn_gate_inp"})


def gates_and_ups(layer: StoredLayer) -> Matrix:
    """One stack of experts, in which each has its gate and then its up projection."""
    parts = [layer["ffn_gate_exps.weight"], layer["ffn_up_exps.weight"]]
    return joined(parts, layer.config["num_local_experts"])


def layer_types(marks: Iterable[Any], marked: str, other: str = "full_attention") -> list[str]:
    return [marked if mark else other for mark in marks]


def layers_with(config: Mapping[str, Any], tensor: str) -> list[bool]:
    """Whether each layer has the tensor. A file has fewer layers than tensors."""
    depth = min(config["num_hidden_layers"], len(config["_tensors"]))
    return [f"blk.{layer}.{tensor}" in config["_tensors"] for layer in range(depth)]


def largest(setting: int | list[int]) -> int:
    """Of a setting that may be given for each layer, with zeros for those that lack the block."""
    return max(setting) if isinstance(setting, list) else setting


def two_ropes(config: Mapping[str, Any]) -> dict[str, Any]:
    """A proportional rope, which is stored as divisors, and the plain one of sliding layers."""
    divisors = config["rope_scaling"]["short_factor"]
    full = {
        "rope_type": "proportional",
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": sum(divisor < _STILL for divisor in divisors) / len(divisors),
    }
    ropes = {"full_attention": full, "sliding_attention": {"rope_theta": config["_local_theta"]}}
    return {"rope_parameters": ropes, "rope_scaling": None, "rope_theta": None}


WINDOW_SETTINGS = {
    "attention.sliding_window_pattern": "_slides",
    "rope.freq_base_swa": "_local_theta",
}
# Where a layer's second norm is not called ffn_norm.
POST_ATTENTION_NORM = in_layers({"post_attention_layernorm": "post_attention_norm"})
# Of layers with a norm on both sides of each half, under Gemma's names.
SANDWICH_NORMS = POST_ATTENTION_NORM | in_layers(
    {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}
)
EXPERT_MODULES = mlp_names("mlp.experts", "_exps") | in_layers(
    {"mlp.gate": "ffn_gate_inp", "mlp.experts.gate_up_proj": "ffn_gate_up_exps"}
)
EXPERT_SETTINGS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# Of experts that are routed as DeepSeek V3's are.
GROUPED_MODULES = {
    **EXPERT_MODULES,
    **mlp_names("mlp.shared_experts", "_shexp"),
    **in_layers({"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}),
}
GROUPED_SETTINGS = {
    **EXPERT_SETTINGS,
    "expert_count": "n_routed_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}


def grouped_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """What llama.cpp takes a missing setting to mean."""
    usual = {"n_shared_experts": 0, "routed_scaling_factor": 1.0, "norm_topk_prob": False}
    return {key: config.get(key, value) for key, value in usual.items()}
