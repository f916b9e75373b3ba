"""The GGUF files of LFM2 and LFM3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfright.models import gguf_names as names
from selfright.models.llama import GGUF_MODULES
from selfright.weights.gguf.layout import GgufLayout


def _implied(config: Mapping[str, Any]) -> dict[str, Any]:
    convolves = names.layers_with(config, "shortconv.conv.weight")
    return {
        "layer_types": names.layer_types(convolves, "conv"),
        "num_key_value_heads": names.largest(config["num_key_value_heads"]),
        "conv_bias": any(names.layers_with(config, "shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
    }


def _implied_with_experts(config: Mapping[str, Any]) -> dict[str, Any]:
    return _implied(config) | {
        "num_dense_layers": config.get("num_dense_layers", 0),
        "use_expert_bias": any(names.layers_with(config, "exp_probs_b.bias")),
    }


def _implied_for_lfm3(config: Mapping[str, Any]) -> dict[str, Any]:
    implied = _implied(config)
    kinds = zip(implied["layer_types"], config["_slides"], strict=True)
    return implied | {
        "layer_types": ["sliding_attention" if slides else kind for kind, slides in kinds],
        "use_sandwich_norm": any(names.layers_with(config, "post_ffw_norm.weight")),
        "use_attention_gate": any(names.layers_with(config, "attn_gate.weight")),
        **names.two_ropes(config),
    }


LFM2 = GgufLayout(
    "lfm2",
    "lfm2",
    {
        **GGUF_MODULES,
        **names.mlp_names("feed_forward", names=("w1", "w3", "w2")),
        "model.embedding_norm": "token_embd_norm",
        **names.in_layers(
            {
                "operator_norm": "attn_norm",
                "ffn_norm": "ffn_norm",
                "self_attn.q_layernorm": "attn_q_norm",
                "self_attn.k_layernorm": "attn_k_norm",
                "self_attn.out_proj": "attn_output",
                "conv.conv": "shortconv.conv",
                "conv.in_proj": "shortconv.in_proj",
                "conv.out_proj": "shortconv.out_proj",
            }
        ),
    },
    {"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"},
    _implied,
)
LFM2_MOE = GgufLayout(
    "lfm2moe",
    "lfm2_moe",
    {
        **LFM2.modules,
        **names.numbered_expert_names("feed_forward"),
        **names.in_layers({"feed_forward.expert_bias": "exp_probs_b.bias"}),
    },
    {
        **LFM2.settings,
        **names.EXPERT_SETTINGS,
        "expert_weights_scale": "routed_scaling_factor",
        "leading_dense_block_count": "num_dense_layers",
    },
    _implied_with_experts,
)
LFM3 = GgufLayout(
    "lfm3",
    "lfm3",
    {
        **LFM2.modules,
        "model.embedding_norm": "output_norm",
        **names.in_layers(
            {
                "post_operator_norm": "post_attention_norm",
                "post_ffn_norm": "post_ffw_norm",
                "self_attn.gate_proj": "attn_gate",
            }
        ),
    },
    {**LFM2.settings, **names.WINDOW_SETTINGS},
    _implied_for_lfm3,
)
