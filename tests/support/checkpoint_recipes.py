"""The settings of each random checkpoint. Windows and original lengths are short on purpose."""

from dataclasses import dataclass, field

WINDOW = 24
ORIGINAL_LENGTH = 64
IMAGE_TOKEN = 5


@dataclass(frozen=True)
class Recipe:
    architecture: str
    settings: dict
    # Those of the outer config, for a model that nests `settings` in its text_config.
    outer: dict = field(default_factory=dict)
    dtype: str = "bfloat16"
    # False saves tensors as transformers holds them, not as the family is published.
    published_layout: bool = True


def _rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **more}}


def _stretched(kind, **more):
    return _rope(kind, factor=4.0, original_max_position_embeddings=ORIGINAL_LENGTH, **more)


_SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SMALL, "num_key_value_heads": 2, "intermediate_size": 256, **_rope("default")}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 3}
_GEMMA = {
    **_LLAMA,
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
    **_LLAMA,
    **_EXPERTS,
    "num_hidden_layers": 3,
    "num_experts": 8,
    "mlp_only_layers": [1],
    "norm_topk_prob": True,
}
_MIXTRAL = {**_LLAMA, "intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 3}
_DEEPSEEK = {
    **_LLAMA,
    **_EXPERTS,
    **_stretched("yarn", mscale=1.0, mscale_all_dim=0.8),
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
    **_SMALL,
    **_rope("default", partial_rotary_factor=0.5, mrope_section=[6, 5, 5], mrope_interleaved=True),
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
_QWEN3_5_MOE = {**_QWEN3_5, **_EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 96}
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

RECIPES = {
    "llama": Recipe(
        "LlamaForCausalLM",
        {
            **_LLAMA,
            **_stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
            "tie_word_embeddings": True,
        },
    ),
    "llama_linear": Recipe(
        "LlamaForCausalLM",
        {**_LLAMA, **_rope("linear", factor=3.0), "attention_bias": True, "mlp_bias": True},
        dtype="float16",
    ),
    "mistral": Recipe("MistralForCausalLM", {**_LLAMA, "head_dim": 48, "sliding_window": WINDOW}),
    "phi3": Recipe("Phi3ForCausalLM", {**_LLAMA, "sliding_window": WINDOW}),
    "phi3_longrope": Recipe(
        "Phi3ForCausalLM",
        {
            **_LLAMA,
            **_rope(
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
        {**_LLAMA, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen2_yarn": Recipe("Qwen2ForCausalLM", {**_LLAMA, **_stretched("yarn", beta_fast=4.0)}),
    "qwen3": Recipe("Qwen3ForCausalLM", {**_LLAMA, "head_dim": 64, "tie_word_embeddings": True}),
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
    ),
    "qwen3_5_text": Recipe("Qwen3_5ForCausalLM", _QWEN3_5_DENSE),
    "qwen3_5_moe": Recipe("Qwen3_5MoeForConditionalGeneration", _QWEN3_5_MOE, _TOWER),
    "qwen3_5_moe_stacked": Recipe("Qwen3_5MoeForCausalLM", _QWEN3_5_MOE, published_layout=False),
    "granite": Recipe(
        "GraniteForCausalLM",
        {
            **_LLAMA,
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
            **_LLAMA,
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
            **_stretched("yarn", truncate=False),
            "head_dim": 48,
            "sliding_window": WINDOW,
            "swiglu_limit": 1.5,
            "swiglu_alpha": 1.4,
        },
    ),
    "opt": Recipe("OPTForCausalLM", {**_SMALL, "ffn_dim": 256}, dtype="float16"),
    "opt_350m": Recipe(
        "OPTForCausalLM",
        {**_SMALL, "ffn_dim": 256, "word_embed_proj_dim": 64, "do_layer_norm_before": False},
        dtype="float16",
    ),
    "gpt2": Recipe(
        "GPT2LMHeadModel", {**_SMALL, "scale_attn_by_inverse_layer_idx": True}, dtype="float32"
    ),
}
