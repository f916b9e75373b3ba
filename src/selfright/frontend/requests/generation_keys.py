"""What becomes of each key of a generation_config.json. These list all that transformers has."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from selfright.protocol.errors import ConfigError

# Each is a request's default, under its name in SamplingParams.
PARAMETERS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "skip_special_tokens")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
HONOURED = (
    *PARAMETERS,
    "do_sample",
    "eos_token_id",
    "max_length",
    "suppress_tokens",
    "bad_words_ids",
)

# Refused, unless it is empty or has one of these values, at which it does nothing.
_REFUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "constraints"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), ()),
    "min_length": (0, 1),  # it counts the prompt
    "token_healing": (False,),
}
_REFUSED_IF_SAMPLING: dict[str, tuple[object, ...]] = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}
_REFUSED_IF_GREEDY: dict[str, tuple[object, ...]] = {"penalty_alpha": (0,)}
REFUSED = _REFUSED | _REFUSED_IF_SAMPLING | _REFUSED_IF_GREEDY

HARMLESS = (
    # Only beam search reads these.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    # What is returned, and for how long the caller waits: the request says.
    *("num_return_sequences", "return_dict_in_generate", "output_scores", "output_logits"),
    *("output_attentions", "output_hidden_states", "renormalize_logits", "max_time"),
    # How transformers computes the same tokens.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "remove_invalid_values"),
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("assistant_ensemble_weight", "target_lookbehind", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # Nothing is padded, and there is always a prompt.
    *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("transformers_version", "_from_model_config", "_commit_hash"),
)


def check_supported(settings: Mapping[str, Any]) -> None:
    refused = _REFUSED | (_REFUSED_IF_SAMPLING if settings.get("do_sample") else _REFUSED_IF_GREEDY)
    asked = [key for key, idle in refused.items() if settings.get(key) not in (None, [], {}, *idle)]
    if asked:
        raise ConfigError(
            f"The generation config sets {' and '.join(asked)}, which Selfright lacks. To generate "
            f"without, pass --override-generation-config '{json.dumps(dict.fromkeys(asked))}'."
        )
