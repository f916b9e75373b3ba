"""The GGUF files of the families with Mamba-2 layers: Nemotron-H and Granite 4."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfright.models import gguf_names as names
from selfright.models.granite import GGUF_MULTIPLIERS
from selfright.models.llama import GGUF_MODULES, LLAMA_GGUF
from selfright.ops.matrices import Matrix
from selfright.weights.gguf.layout import GgufLayout, StoredLayer
from selfright.weights.gguf.restoring import joined, log_of_decay

_MAMBA = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
# Without rope, it does not matter that the converter reorders the columns of queries and keys.
_NEMOTRON_MIXERS = {
    **_MAMBA,
    **{f"{kind}_proj": f"attn_{kind}" for kind in "qkv"},
    "o_proj": "attn_output",
    **{
        f"{module}{kind}_proj": f"ffn_{kind}{suffix}"
        for module, suffix in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
        for kind in ("up", "down")
    },
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
}


def _a_log(layer: StoredLayer) -> Matrix:
    return log_of_decay(layer["ssm_a"])


def _has(config: Mapping[str, Any], tensor: str) -> bool:
    return any(names.layers_with(config, tensor))


def _implied_for_nemotron(config: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    marks = zip(*(names.layers_with(config, tensor) for tensor in kinds.values()), strict=True)
    letters = ([*kinds, "-"][[*found, True].index(True)] for found in marks)
    return {
        **(names.grouped_defaults(config) if "n_routed_experts" in config else {}),
        "hybrid_override_pattern": "".join(letters),
        "num_key_value_heads": names.largest(config["num_key_value_heads"]),
        "intermediate_size": names.largest(config["intermediate_size"]),
        "mamba_head_dim": config["_inner"] // config["mamba_num_heads"],
        "use_conv_bias": _has(config, "ssm_conv1d.bias"),
        "use_bias": _has(config, "ssm_in.bias"),
        **dict.fromkeys(("rope_theta", "partial_rotary_factor")),
    }


def _implied_for_granite(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "layer_types": names.layer_types(names.layers_with(config, "ssm_a"), "mamba", "attention"),
        "num_key_value_heads": names.largest(config["num_key_value_heads"]),
        "num_local_experts": config.get("num_local_experts", 0),
        "mamba_expand": config["_inner"] // config["hidden_size"],
        "mamba_conv_bias": _has(config, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(config, "ssm_in.bias"),
        "position_embedding_type": "rope" if "_turns" in config else "nope",
    }


def _shared(layer: StoredLayer, kind: str) -> Matrix:
    """In a model with no experts, the shared MLP is stored as an ordinary one."""
    return layer[f"ffn_{kind}{'_shexp' if layer.config['num_local_experts'] else ''}.weight"]


NEMOTRON_H = GgufLayout(
    "nemotron_h",
    "nemotron_h",
    {
        "backbone.embeddings": "token_embd",
        "backbone.norm_f": "output_norm",
        "lm_head": "output",
        **names.in_layers(
            {"norm": "attn_norm"} | {f"mixer.{a}": b for a, b in _NEMOTRON_MIXERS.items()},
            body="backbone",
        ),
    },
    {
        **names.GROUPED_SETTINGS,
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
        "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
        "ssm.inner_size": "_inner",
    },
    _implied_for_nemotron,
    restored={"backbone.layers.*.mixer.A_log": _a_log},
    other_architectures=("nemotron_h_moe",),
)
GRANITE_HYBRID = GgufLayout(
    "granitehybrid",
    "granitemoehybrid",
    GGUF_MODULES
    | names.in_layers({f"mamba.{ours}": theirs for ours, theirs in _MAMBA.items()})
    | names.in_layers(
        {
            "block_sparse_moe.router.layer": "ffn_gate_inp",
            "block_sparse_moe.output_linear": "ffn_down_exps",
        }
    ),
    {
        **GGUF_MULTIPLIERS,
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_feed_forward_length": "shared_intermediate_size",
        "rope.scaling.finetuned": "_turns",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
        "ssm.inner_size": "_inner",
    },
    _implied_for_granite,
    LLAMA_GGUF.interleaved,
    restored={
        "model.layers.*.mamba.A_log": _a_log,
        "model.layers.*.block_sparse_moe.input_linear.weight": names.gates_and_ups,
        "model.layers.*.shared_mlp.input_linear.weight": lambda layer: joined(
            [_shared(layer, "gate"), _shared(layer, "up")]
        ),
        "model.layers.*.shared_mlp.output_linear.weight": lambda layer: _shared(layer, "down"),
    },
)
