"""Families with recurrent layers, and those with latent attention that came after DeepSeek V3."""

from tests.support.recipes import EXPERTS, LLAMA, SMALL, WINDOW, Recipe

_GROUPED = {**SMALL, "num_key_value_heads": 2}
_DELTA_NET = {
    **_GROUPED,
    **EXPERTS,
    "num_hidden_layers": 3,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 8,
    "shared_expert_intermediate_size": 96,
}

_LFM2 = {**_GROUPED, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# A final norm of mixed signs keeps a tied head from echoing its input.
_LFM2_NORMS = {"embedding_norm": (0, 1), "[qk]_layernorm": (1.6, 0.3)}

_NEMOTRON = {
    **_GROUPED,
    **EXPERTS,
    "num_hidden_layers": 5,
    "head_dim": 48,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 4,
    "ssm_state_size": 16,
    "intermediate_size": 96,
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 96,
}
# Squared activations would drown what the mixers add, and any fault in them.
_NEMOTRON_WEIGHTS = {"embeddings": (0, 1), "down_proj": (0, 0.04)}
_GRANITE = {
    **LLAMA,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "intermediate_size": 64,
    "shared_intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "position_embedding_type": "nope",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.1,
    "rms_norm_eps": 0.02,  # large enough to matter: only the stream's norms rescale it
    "tie_word_embeddings": True,
}

_LATENT = {
    **SMALL,
    **EXPERTS,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
    "first_k_dense_replace": 1,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 8,
}
# With few heads, many tokens would tie at a score of zero, and transformers picks any of those.
_SPARSE = {**_LATENT, "index_topk": 40, "index_n_heads": 32, "index_head_dim": 32}

RECIPES = {
    "qwen3_8": Recipe(
        "Qwen3_5MoeForCausalLM",
        _DELTA_NET,
        published="Qwen--Qwen3.8-2.4T-A95B-FP8",
        wrong={"output_gate_type": "sigmoid"},
    ),
    "qwen3_next": Recipe(
        "Qwen3NextForCausalLM",
        {**LLAMA, **_DELTA_NET, "mlp_only_layers": [1]},
        family=True,
        wrong={"norm_topk_prob": False, "rope_parameters.partial_rotary_factor": 0.5},
    ),
    "lfm2": Recipe(
        "Lfm2ForCausalLM",
        {**_LFM2, "block_ff_dim": 350, "block_multiple_of": 32}
        | {"block_dim": 128, "conv_dim": 128, "num_heads": 4},
        published="LiquidAI--LFM2.5-350M",
        weights=_LFM2_NORMS,
        family=True,
        wrong={"rope_parameters.rope_theta": 500000.0, "norm_eps": 0.01},
    ),
    "lfm2_moe": Recipe(
        "Lfm2MoeForCausalLM",
        {**LLAMA, **_LFM2, **EXPERTS, "num_experts": 8, "num_dense_layers": 1}
        | {"conv_bias": True, "conv_L_cache": 4, "routed_scaling_factor": 1.5},
        weights=_LFM2_NORMS,
        family=True,
        wrong={"routed_scaling_factor": 1.4, "norm_topk_prob": False},
    ),
    "lfm3": Recipe(
        "Lfm3ForCausalLM",
        {**_LFM2, "layer_types": ["conv", "sliding_attention", "full_attention"]}
        | {"intermediate_size": 256, "head_dim": 48, "sliding_window": WINDOW},
        weights=_LFM2_NORMS,
        family=True,
        wrong={"sliding_window": WINDOW + 1, "rope_parameters.sliding_attention.rope_theta": 9e3},
    ),
    # As published, which llama.cpp's converter needs: no bias, and no scale.
    "lfm2_moe_plain": Recipe(
        "Lfm2MoeForCausalLM",
        {**LLAMA, **_LFM2, **EXPERTS, "num_experts": 8, "num_dense_layers": 1},
        weights=_LFM2_NORMS,
        wide=True,
    ),
    "nemotron_nano": Recipe(
        "NemotronHForCausalLM",
        {**_NEMOTRON, "hybrid_override_pattern": "M-M*E"},
        published="nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        weights=_NEMOTRON_WEIGHTS,
        wrong={"mlp_hidden_act": "relu"},
    ),
    "nemotron_super": Recipe(
        "NemotronHForCausalLM",
        {**_NEMOTRON, "hybrid_override_pattern": "MEM*E", "moe_latent_size": 64},
        published="nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
        weights=_NEMOTRON_WEIGHTS,
        family=True,
        wrong={"routed_scaling_factor": 4.5},
    ),
    "nemotron_lightning": Recipe(
        "NemotronHForCausalLM",
        {**_NEMOTRON, "layers_block_type": ["mamba", "moe", "attention", "moe", "mamba"]},
        published="nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4",
        weights=_NEMOTRON_WEIGHTS,
    ),
    "nemotron_biases_stacked": Recipe(
        "NemotronHForCausalLM",
        {**_NEMOTRON, "hybrid_override_pattern": "ME*-M", "moe_latent_size": 64, "n_groups": 2}
        | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False},
        published_layout=False,
        weights=_NEMOTRON_WEIGHTS,
        wide=True,
    ),
    "granite_hybrid": Recipe(
        "GraniteMoeHybridForCausalLM",
        _GRANITE,
        family=True,
        wrong={"position_embedding_type": "rope", "num_experts_per_tok": 2, "rms_norm_eps": 0.03},
    ),
    "granite_hybrid_dense": Recipe(
        "GraniteMoeHybridForCausalLM",
        {**_GRANITE, "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_proj_bias": True},
        wide=True,
    ),
    "granite_hybrid_renamed": Recipe(
        "GraniteMoeHybridForCausalLM", _GRANITE, published_layout=False, wide=True
    ),
    "deepseek_v32": Recipe(
        "DeepseekV32ForCausalLM",
        {**_SPARSE, "n_group": 4, "topk_group": 2},
        published="deepseek-ai--DeepSeek-V3.2",
        family=True,
        wrong={"index_topk": 41},
    ),
    "glm_moe_dsa": Recipe(
        "GlmMoeDsaForCausalLM",
        {**_SPARSE, "num_hidden_layers": 4, "qk_head_dim": 48, "head_dim": 32}
        | {"indexer_types": ["full", "full", "shared", "shared"]}
        | {"mlp_layer_types": ["dense", "sparse", "dense", "sparse"]},
        published="zai-org--GLM-5.3",
        family=True,
        wrong={"index_topk": 39, "indexer_rope_interleave": False},
    ),
    "kimi_k25": Recipe(
        "Kimi_K25ForConditionalGeneration",
        {**_LATENT, "quantization_config": None},
        {
            "vision_config": dict.fromkeys(("hidden_size", "intermediate_size"), 16)
            | {"num_hidden_layers": 1, "num_attention_heads": 1}
        }
        | {"projection_hidden_size": 16},
        published="moonshotai--Kimi-K2.5",
        family=True,
        wrong={"text_config.routed_scaling_factor": 2.5},
    ),
}
