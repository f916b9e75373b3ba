"""Options that vLLM has dropped, each with what to use in its place. None of them is accepted."""

from __future__ import annotations

_OURS = {
    "task": "--runner and --convert",
    "override_pooler_config": "--pooler-config",
    "speculative_model num_speculative_tokens ngram_prompt_lookup_max "
    "ngram_prompt_lookup_min": "--speculative-config",
    "worker_use_ray": "--distributed-executor-backend ray",
    "enable_reasoning": "--reasoning-parser",
    "log_config_file": "VLLM_LOGGING_LEVEL",
    """
    calculate_kv_scales cuda_graph_sizes disable_async_output_proc disable_cascade_attn
    disable_frontend_multiprocessing disable_mm_preprocessor_cache guided_decoding_backend
    mamba_cache_mode max_long_partial_prefills max_num_partial_prefills max_seq_len_to_capture
    num_lookahead_slots num_scheduler_steps preemption_mode scheduler_delay_factor
    tokenizer_pool_size use_v2_block_manager
    """: "nothing: it only tuned vLLM's internals",
}
INSTEAD = {name: ours for names, ours in _OURS.items() for name in names.split()}
