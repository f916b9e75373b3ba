"""The settings of each random checkpoint: those below, and those of each module in recipes/."""

import pkgutil

from tests.support import recipes
from tests.support.recipes import (
    EXPERTS,
    IMAGE_TOKEN,
    LLAMA,
    ORIGINAL_LENGTH,
    SMALL,
    WINDOW,
    Recipe,
    rope,
    stretched,
)
from tests.support.wide import WIDE

_GEMMA = {
    **LLAMA,
    "num_hidden_layers": 3,
    "head_dim": 48,
    "query_pre_attn_scalar": 40,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 20000.0, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
_SIGLIP = {
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    },
    "mm_tokens_per_image": 4,
}
_QWEN3_MOE = {
    **LLAMA,
    **EXPERTS,
    "num_hidden_layers": 3,
    "num_experts": 8,
    "mlp_only_layers": [1],
    "norm_topk_prob": True,
}
_MIXTRAL = {**LLAMA, "intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 3}
_DEEPSEEK = {
    **LLAMA,
    **EXPERTS,
    **stretched("yarn", mscale=1.0, mscale_all_dim=0.8),
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
_QWEN3_5 = {
    **SMALL,
    **rope("default", partial_rotary_factor=0.5, mrope_section=[6, 5, 5], mrope_interleaved=True),
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN3_5_DENSE = {**_QWEN3_5, "intermediate_size": 256}
_QWEN3_5_MOE = {**_QWEN3_5, **EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 96}
_TOWER = {
    "vision_config": {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_heads": 2,
        "out_hidden_size": 128,
        "num_position_embeddings": 36,
    },
    "vision_start_token_id": 3,
    "vision_end_token_id": 4,
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 6,
}
_TOWER_FILES = {
    "preprocessor_config.json": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.45, 0.4],
        "image_std": [0.3, 0.25, 0.35],
    }
}

ALL_RECIPES = {
    "llama": Recipe(
        "LlamaForCausalLM",
        {
            **LLAMA,
            **stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
            "tie_word_embeddings": True,
        },
    ),
    "llama_linear": Recipe(
        "LlamaForCausalLM",
        {**LLAMA, **rope("linear", factor=3.0), "attention_bias": True, "mlp_bias": True},
        dtype="float16",
    ),
    "mistral": Recipe("MistralForCausalLM", {**LLAMA, "head_dim": 48, "sliding_window": WINDOW}),
    "phi3": Recipe("Phi3ForCausalLM", {**LLAMA, "sliding_window": WINDOW}),
    "phi3_longrope": Recipe(
        "Phi3ForCausalLM",
        {
            **LLAMA,
            **rope(
                "longrope",
                partial_rotary_factor=0.75,
                short_factor=[1 + index / 20 for index in range(12)],
                long_factor=[1 + index / 2 for index in range(12)],
            ),
            "original_max_position_embeddings": ORIGINAL_LENGTH,
        },
    ),
    "gemma3": Recipe("Gemma3ForCausalLM", _GEMMA),
    "gemma3_multimodal": Recipe("Gemma3ForConditionalGeneration", _GEMMA, _SIGLIP),
    "gemma3_multimodal_renamed": Recipe(
        "Gemma3ForConditionalGeneration", _GEMMA, _SIGLIP, published_layout=False
    ),
    "qwen2": Recipe(
        "Qwen2ForCausalLM",
        {**LLAMA, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen2_yarn": Recipe("Qwen2ForCausalLM", {**LLAMA, **stretched("yarn", beta_fast=4.0)}),
    "qwen3": Recipe("Qwen3ForCausalLM", {**LLAMA, "head_dim": 64, "tie_word_embeddings": True}),
    "qwen3_moe": Recipe("Qwen3MoeForCausalLM", _QWEN3_MOE),
    "qwen3_moe_stacked": Recipe(
        "Qwen3MoeForCausalLM", {**_QWEN3_MOE, "norm_topk_prob": False}, published_layout=False
    ),
    "deepseek_v3": Recipe("DeepseekV3ForCausalLM", _DEEPSEEK),
    "deepseek_v3_plain_queries": Recipe(
        "DeepseekV3ForCausalLM",
        {**_DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1},
        published_layout=False,
    ),
    "qwen3_5": Recipe(
        "Qwen3_5ForConditionalGeneration",
        {**_QWEN3_5_DENSE, "tie_word_embeddings": True},
        {**_TOWER, "tie_word_embeddings": True},
        files=_TOWER_FILES,
    ),
    "qwen3_5_text": Recipe("Qwen3_5ForCausalLM", _QWEN3_5_DENSE),
    "qwen3_5_moe": Recipe(
        "Qwen3_5MoeForConditionalGeneration", _QWEN3_5_MOE, _TOWER, files=_TOWER_FILES
    ),
    "qwen3_5_moe_stacked": Recipe("Qwen3_5MoeForCausalLM", _QWEN3_5_MOE, published_layout=False),
    "granite": Recipe(
        "GraniteForCausalLM",
        {
            **LLAMA,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.4,
            "logits_scaling": 1.1,
            "rms_norm_eps": 0.02,  # large enough to matter, since it is rescaled
            "tie_word_embeddings": True,
        },
    ),
    "smollm3": Recipe(
        "SmolLM3ForCausalLM",
        {
            **LLAMA,
            "num_hidden_layers": 3,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
        },
    ),
    "mixtral": Recipe("MixtralForCausalLM", _MIXTRAL),
    "mixtral_stacked": Recipe(
        "MixtralForCausalLM", {**_MIXTRAL, "sliding_window": WINDOW}, published_layout=False
    ),
    "gpt_oss": Recipe(
        "GptOssForCausalLM",
        {
            **_MIXTRAL,
            **stretched("yarn", truncate=False),
            "head_dim": 48,
            "sliding_window": WINDOW,
            "swiglu_limit": 1.5,
            "swiglu_alpha": 1.4,
        },
    ),
    "opt": Recipe("OPTForCausalLM", {**SMALL, "ffn_dim": 256}, dtype="float16"),
    "opt_350m": Recipe(
        "OPTForCausalLM",
        {**SMALL, "ffn_dim": 256, "word_embed_proj_dim": 64, "do_layer_norm_before": False},
        dtype="float16",
    ),
    "gpt2": Recipe(
        "GPT2LMHeadModel", {**SMALL, "scale_attn_by_inverse_layer_idx": True}, dtype="float32"
    ),
}
for _module in pkgutil.iter_modules(recipes.__path__):
    _more = pkgutil.resolve_name(f"{recipes.__name__}.{_module.name}:RECIPES")
    assert not _more.keys() & ALL_RECIPES.keys(), f"{_module.name} repeats a recipe's name"
    ALL_RECIPES |= _more

# Those that this run compares with transformers.
RECIPES = {name: recipe for name, recipe in ALL_RECIPES.items() if WIDE or not recipe.wide}
