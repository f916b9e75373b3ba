"""The GGUF files of DeepSeek V3, and of the families that have its latent attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from selfright.models import gguf_names as names
from selfright.models.llama import GGUF_MODULES
from selfright.ops.matrices import Matrix
from selfright.weights.gguf.layout import GgufLayout, StoredLayer
from selfright.weights.gguf.restoring import joined, transposed_heads

_SIGMOID = 2  # in expert_gating_func


def _expansion(layer: StoredLayer) -> Matrix:
    """All but the first files hold its keys' half, transposed, apart from its values' half."""
    if "attn_k_b.weight" not in layer:
        return layer["attn_kv_b.weight"]
    heads = layer.config["num_attention_heads"]
    keys = transposed_heads(layer["attn_k_b.weight"], heads)
    return joined([keys, layer["attn_v_b.weight"]], heads)


def _implied(config: Mapping[str, Any]) -> dict[str, Any]:
    rotary, rope = config["qk_rope_head_dim"], config["rope_scaling"]
    if rope and "_gain" in config:  # a tenth of it is stored
        rope = rope | dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * config["_gain"], 6))
    # A file may not state its scoring. DeepSeek V2's softmax has no bias.
    biased = any(names.layers_with(config, "exp_probs_b.bias"))
    is_sigmoid = config.get("_scoring", _SIGMOID * biased) == _SIGMOID
    return {
        **names.grouped_defaults(config),
        "first_k_dense_replace": config.get("first_k_dense_replace", 0),
        "scoring_func": "sigmoid" if is_sigmoid else "softmax",
        "qk_nope_head_dim": config.get("_keys", config["head_dim"]) - rotary,
        "v_head_dim": config.get("v_head_dim") or config["_values"],
        "rope_scaling": rope,
        "q_lora_rank": config.get("q_lora_rank"),
        **dict.fromkeys(("head_dim", "num_key_value_heads", "partial_rotary_factor")),
    }


def _indexers(config: Mapping[str, Any]) -> dict[str, Any]:
    """The first files list none. llama.cpp then tells GLM-5.2, which shares, by its context."""
    if "_indexes" in config:
        return {"indexer_types": names.layer_types(config["_indexes"], "full", "shared")}
    is_5_2 = config["max_position_embeddings"] >= 1 << 20
    return {"index_topk_freq": 4, "index_skip_topk_offset": 3} if is_5_2 else {}


DEEPSEEK_V3 = GgufLayout(
    "deepseek2",
    "deepseek_v3",
    GGUF_MODULES
    | names.GROUPED_MODULES
    | names.in_layers(
        {
            "self_attn.q_a_proj": "attn_q_a",
            "self_attn.q_a_layernorm": "attn_q_a_norm",
            "self_attn.q_b_proj": "attn_q_b",
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        }
    ),
    settings={
        **names.GROUPED_SETTINGS,
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_gating_func": "_scoring",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.key_length_mla": "_keys",
        "attention.value_length_mla": "v_head_dim",
        "attention.value_length": "_values",
        "rope.dimension_count": "qk_rope_head_dim",
        "rope.scaling.yarn_log_multiplier": "_gain",
    },
    implied=_implied,
    restored={"model.layers.*.self_attn.kv_b_proj.weight": _expansion},
)
DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    architecture="deepseek32",
    model_type="deepseek_v32",
    modules={
        **DEEPSEEK_V3.modules,
        **names.in_layers(
            {
                "self_attn.indexer.wq_b": "indexer.attn_q_b",
                "self_attn.indexer.wk": "indexer.attn_k",
                "self_attn.indexer.k_norm": "indexer.k_norm",
                "self_attn.indexer.weights_proj": "indexer.proj",
            }
        ),
    },
    settings={
        **DEEPSEEK_V3.settings,
        "attention.indexer.head_count": "index_n_heads",
        "attention.indexer.key_length": "index_head_dim",
        "attention.indexer.top_k": "index_topk",
    },
)
GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    architecture="glm-dsa",
    model_type="glm_moe_dsa",
    settings={**DEEPSEEK_V32.settings, "attention.indexer.types": "_indexes"},
    implied=lambda config: _implied(config) | _indexers(config),
    spare=("blk.*.indexer.*",),
)
