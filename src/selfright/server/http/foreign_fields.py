"""Fields of other servers and other routes that would change a reply.

A client that sends one believes that it took effect, so it is refused unless it asks for nothing.
A route that has a field of the same name is not concerned.
"""

from __future__ import annotations

from typing import Any

from selfright.text.chat.conversation import FOREIGN_FIELDS

_SAMPLERS = "sample with temperature, top_p, top_k and min_p"
_PENALTIES = "use repetition_penalty, presence_penalty or frequency_penalty"

REFUSED = {
    **dict.fromkeys(("grammar", "ebnf", "grammar_string"), "use structured_outputs.grammar"),
    **dict.fromkeys(("json_schema", "format", "response_schema"), "use structured_outputs.json"),
    "regex": "use structured_outputs.regex",
    **dict.fromkeys(
        (
            *("typical_p", "tfs_z", "top_a", "top_n_sigma", "mirostat", "mirostat_mode"),
            *("dynatemp_range", "xtc_probability"),
        ),
        _SAMPLERS,
    ),
    **dict.fromkeys(("dry_multiplier", "no_repeat_ngram_size"), _PENALTIES),
    **dict.fromkeys(
        ("options", "parameters", "sampling_params", "generation_config", "extra_body"),
        "give each setting as a field of the body",
    ),
    "do_sample": "set temperature to 0",
    **dict.fromkeys(("lora", "lora_path", "lora_request"), "give the adapter's name as model"),
    "guided_whitespace_pattern": "use structured_outputs.whitespace_pattern",
    "stop_regex": "use stop",
    **dict.fromkeys(
        (
            *("prompt", "messages", "input", "system", "system_prompt", "instructions"),
            *("documents", "tools", "images", "image_data", "multi_modal_data"),
            *("input_prefix", "input_suffix", "input_extra", "history", "chat_history", "preamble"),
            *("context", "data_sources", "template"),
        ),
        "on this route it would not reach the model",
    ),
}

# In a message of the Responses or Messages API.
REFUSED_IN_A_TURN = dict.fromkeys(
    (*FOREIGN_FIELDS, "tool_calls", "function_call", "reasoning", "reasoning_content"),
    "in this place it would not reach the model",
)

# The values that ask for nothing, where those are not just the false and empty ones.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "json_schema": ("",),  # {} demands JSON
    "typical_p": (0, 1),
    "tfs_z": (0, 1),
    "top_n_sigma": (0, -1),
    "output_mode": ("tokens",),
    "padding": ("do_not_pad", False),
    "format": ("", "text"),
    "rank_fields": ([], ["text"]),
    "task": ("", "embed", "classify", "score"),
    "output_dtype": ("float",),
    "embedding_types": ([], ["float"]),
    "do_sample": (True,),
    "n_predict": (-1, -2),
    "repeat_penalty": (1,),
    **dict.fromkeys(("guided_whitespace_pattern", "activation", "softmax"), ()),
}

# Our name for each. Some clients send a setting under all of its names.
SYNONYMS = {
    **dict.fromkeys(
        ("n_predict", "max_new_tokens", "max_output_tokens", "max_completion_tokens"), "max_tokens"
    ),
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
