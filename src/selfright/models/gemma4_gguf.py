"""Gemma 4's GGUF files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfright.models import gguf_names as names
from selfright.models.llama import GGUF_MODULES
from selfright.weights.gguf.layout import GgufLayout


def _implied(config: Mapping[str, Any]) -> dict[str, Any]:
    slides, widths = config["_slides"], config["intermediate_size"]
    kv_heads = config["num_key_value_heads"]
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(slides)
    of_kind = dict(zip(slides, kv_heads, strict=True))
    return {
        "layer_types": names.layer_types(slides, "sliding_attention"),
        "head_dim": config["_local_head_dim"],
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": of_kind.get(1, kv_heads[0]),
        "num_global_key_value_heads": of_kind[0],
        "attention_k_eq_v": not names.layers_with(config, "attn_v.weight")[slides.index(0)],
        "intermediate_size": widths[0] if isinstance(widths, list) else widths,
        "use_double_wide_mlp": isinstance(widths, list) and widths[0] != widths[-1],
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "enable_moe_block": "num_experts" in config,
        **names.two_ropes(config),
    }


GEMMA4 = GgufLayout(
    "gemma4",
    "gemma4_text",
    {
        **GGUF_MODULES,
        **names.SANDWICH_NORMS,
        **names.mlp_names("experts", "_exps"),
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        **names.in_layers(
            {
                "layer_scalar": "layer_output_scale",
                "per_layer_input_gate": "inp_gate",
                "per_layer_projection": "proj",
                "post_per_layer_input_norm": "post_norm",
                "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
                "post_feedforward_layernorm_1": "post_ffw_norm_1",
                "post_feedforward_layernorm_2": "post_ffw_norm_2",
                "experts.gate_up_proj": "ffn_gate_up_exps",
                "router.proj": "ffn_gate_inp",
                "router.scale": "ffn_gate_inp.scale",
                "router.per_expert_scale": "ffn_down_exps.scale",
            }
        ),
    },
    settings={
        **names.EXPERT_SETTINGS,
        **names.WINDOW_SETTINGS,
        "expert_used_count": "top_k_experts",
        "final_logit_softcapping": "final_logit_softcapping",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "attention.key_length_swa": "_local_head_dim",
    },
    implied=_implied,
    spare=("blk.*.attn_[kv].*", "blk.*.attn_k_norm.*"),  # of layers that read another's keys
)
