"""Current families whose layers are all ordinary attention."""

from tests.support.recipes import EXPERTS, LLAMA, SMALL, WINDOW, Recipe, rope, stretched

_LOCAL, _FULL = "sliding_attention", "full_attention"
_HEADS = {**SMALL, "num_key_value_heads": 2, "head_dim": 32}
_TINY_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

_GEMMA = {
    **_HEADS,
    "intermediate_size": 128,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "layer_types": [_LOCAL, _FULL],
    "vocab_size_per_layer_input": 512,
    "rope_parameters": {_FULL: {"rope_theta": 20000.0}, _LOCAL: {"rope_theta": 500.0}},
}
_GEMMA_E = {
    **_GEMMA,
    "num_hidden_layers": 6,
    "layer_types": [_LOCAL, _FULL, _LOCAL, _LOCAL, _LOCAL, _FULL],
    "num_kv_shared_layers": 3,
    "hidden_size_per_layer_input": 32,
    "rms_norm_eps": 0.01,  # large enough to matter, since one is rescaled
}
_GEMMA_DENSE = {**_GEMMA, "num_global_key_value_heads": 1}
_NO_TOWERS = {"vision_config": None, "audio_config": None, "eos_token_id": 2}
# Its scores are not divided by the root of a head's width, but its router's input is.
_GEMMA_WEIGHTS = {r"[qk]_norm": (0.6, 0.1), r"router\.scale": (11.0, 2.0)}

_PIXTRAL = {"vision_config": {**_TINY_TOWER, "head_dim": 16, "image_size": 28, "patch_size": 14}}
_MINISTRAL = {
    **LLAMA,
    **stretched("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
    "head_dim": 48,
}
_GLM = {**LLAMA, "head_dim": 64}
_LLAMA4 = {
    **_HEADS,
    "num_hidden_layers": 3,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": WINDOW,
    "floor_scale": 16,
    "attn_scale": 0.3,
    "interleave_moe_layer_step": 2,
    "intermediate_size": 64,
    "intermediate_size_mlp": 128,
    "num_local_experts": 4,
    "rope_scaling": {"original_max_position_embeddings": 64},
}
_MIMO = {
    **_HEADS,
    **EXPERTS,
    **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size"), WINDOW),
    **dict.fromkeys(("head_dim", "swa_head_dim"), 48),
    **dict.fromkeys(("v_head_dim", "swa_v_head_dim"), 32),
    **dict.fromkeys(("hybrid_layer_pattern", "moe_layer_freq"), (0, 1)),
    "num_key_value_heads": 1,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "intermediate_size": 128,
    "n_routed_experts": 8,
}

RECIPES = {
    "gemma4": Recipe(
        "Gemma4ForConditionalGeneration",
        _GEMMA_E,
        _NO_TOWERS,
        published="google--gemma-4-E2B-it",
        weights=_GEMMA_WEIGHTS,
        family=True,
        wrong={
            "text_config.sliding_window": WINDOW + 1,
            "text_config.final_logit_softcapping": 40.0,
            "text_config.rope_parameters.full_attention.partial_rotary_factor": 0.3,
            "text_config.rope_parameters.sliding_attention.rope_theta": 550.0,
        },
    ),
    "gemma4_moe": Recipe(
        "Gemma4ForConditionalGeneration",
        {**_GEMMA_DENSE, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64},
        _NO_TOWERS,
        published="google--gemma-4-26B-A4B",
        weights=_GEMMA_WEIGHTS,
        family=True,
        wrong={"text_config.top_k_experts": 4},
    ),
    # With per_layer_config, as a fine-tune's config has.
    "gemma4_dense_resaved": Recipe(
        "Gemma4ForCausalLM",
        _GEMMA_DENSE | {"num_hidden_layers": 12, "layer_types": [_LOCAL, _LOCAL, _FULL] * 4},
        published="nvidia--Gemma-4-31B-IT-NVFP4",
        published_layout=False,
        weights=_GEMMA_WEIGHTS,
        wide=True,
    ),
    "gemma4_unified": Recipe(
        "Gemma4UnifiedForConditionalGeneration",
        {**_HEADS, "intermediate_size": 128, "global_head_dim": 64, "sliding_window": WINDOW},
        {
            "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
            "audio_config": {},
        },
        weights=_GEMMA_WEIGHTS,
        wide=True,
    ),
    "ministral3": Recipe(
        "Mistral3ForConditionalGeneration",
        {**_MINISTRAL, "model_type": "ministral3"},
        _PIXTRAL,
        family=True,
        wrong={"text_config.rope_parameters.llama_4_scaling_beta": 0.12},
    ),
    "ministral3_text": Recipe("Ministral3ForCausalLM", _MINISTRAL, wide=True),
    "mistral3": Recipe(
        "Mistral3ForConditionalGeneration",
        {**LLAMA, "model_type": "mistral", "sliding_window": None},
        {**_PIXTRAL, "tie_word_embeddings": False},
        published_layout=False,
        wide=True,
    ),
    "ministral": Recipe(
        "MinistralForCausalLM",
        {**LLAMA, "head_dim": 32, "sliding_window": WINDOW, "layer_types": [_FULL, _LOCAL]},
        wide=True,
    ),
    "glm": Recipe("GlmForCausalLM", _GLM, wide=True),
    "glm4": Recipe(
        "Glm4ForCausalLM",
        _GLM,
        family=True,
        wrong={"rope_parameters.partial_rotary_factor": 0.25},
    ),
    "glm4_moe": Recipe(
        "Glm4MoeForCausalLM",
        {
            **_GLM,
            **EXPERTS,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 8,
            "routed_scaling_factor": 1.5,
        },
        family=True,
        wrong={"routed_scaling_factor": 1.4, "norm_topk_prob": False},
    ),
    "glm4_moe_lite": Recipe(
        "Glm4MoeLiteForCausalLM",
        {
            **LLAMA,
            **EXPERTS,
            "num_key_value_heads": 4,
            "n_routed_experts": 8,
            "q_lora_rank": 96,
            "kv_lora_rank": 64,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "v_head_dim": 48,
        },
        wide=True,
    ),
    "llama4": Recipe(
        "Llama4ForConditionalGeneration",
        _LLAMA4,
        {
            "vision_config": _TINY_TOWER
            | dict.fromkeys(
                ("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16
            )
            | {"image_size": 28}
        },
        published="meta-llama--Llama-4-Scout-17B-16E-Instruct",
        family=True,
        wrong={
            "text_config.attention_chunk_size": WINDOW + 1,
            "text_config.floor_scale": 17,
            "text_config.use_qk_norm": False,
        },
    ),
    "llama4_text": Recipe(
        "Llama4ForCausalLM",
        {**_LLAMA4, "use_qk_norm": False, "num_experts_per_tok": 2},
        published="meta-llama--Llama-4-Scout-17B-16E-Instruct",
        published_layout=False,
        wide=True,
    ),
    "mimo_v2": Recipe(
        "MiMoV2FlashForCausalLM",
        _MIMO,
        published="XiaomiMiMo--MiMo-V2-Flash",
        family=True,
        wrong={
            "sliding_window_size": WINDOW - 1,
            "attention_value_scale": 0.75,
            "swa_rope_theta": 12000,
        },
    ),
    "mimo_v2_resaved": Recipe(
        "MiMoV2FlashForCausalLM",
        _MIMO,
        published="XiaomiMiMo--MiMo-V2-Flash",
        published_layout=False,
        wide=True,
    ),
    "olmo2": Recipe("Olmo2ForCausalLM", LLAMA, wide=True),
    "olmo3": Recipe(
        "Olmo3ForCausalLM",
        {
            **LLAMA,
            "sliding_window": WINDOW,
            "layer_types": [_LOCAL, _FULL],
            "rope_parameters": {
                _FULL: stretched("yarn")["rope_parameters"],
                _LOCAL: rope("default")["rope_parameters"],
            },
        },
        family=True,
        wrong={"sliding_window": WINDOW + 1, "rope_parameters.full_attention.factor": 4.5},
    ),
    "minimax_m2": Recipe(
        "MiniMaxM2ForCausalLM",
        {
            **_HEADS,
            "attn_type_list": [1, 1],
            "intermediate_size": 64,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "rotary_dim": 16,
        },
        published="MiniMaxAI--MiniMax-M2.7",
        family=True,
        wrong={"rotary_dim": 18, "num_experts_per_tok": 4},
    ),
    "muse_glimmer": Recipe(
        "MuseGlimmerForConditionalGeneration",
        {
            **_HEADS,
            "intermediate_size": 128,
            "sliding_window": WINDOW,
            "layer_types": [_LOCAL, _FULL],
            "layer_rope_theta": [500000.0, 0],
        },
        {
            "vision_config": {**_TINY_TOWER, "layer_types": [_FULL]},
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
        },
        published="meta-models--Muse-Glimmer-30B",
        weights={"lm_head": (0.0, 1.35)},  # output_multiplier takes a fifth of it
        family=True,
        wrong={
            "text_config.qk_scale_factor": 4.1,
            "text_config.output_multiplier": 0.2,
            "text_config.post_norm_eps": 0.01,
            "text_config.layer_rope_theta": [500000.0, 500000.0],
        },
    ),
}
