"""Refuses a key of --hf-overrides that means nothing to the model, such as a misspelt one."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from selfright.protocol.errors import ConfigError

# Read outside the families, or by them only when some other setting asks for it.
_READ_ELSEWHERE = (
    *("architectures", "model_type", "quantization_config", "compression_config"),
    *("eos_token_id", "pad_token_id", "image_token_id", "min_pixels", "max_pixels", "mmproj"),
    *("id2label", "num_labels", "problem_type", "is_matryoshka", "matryoshka_dimensions"),
    *("sentence_transformers", "sbert_ce_default_activation_function", "tie_word_embeddings"),
    *("classifier_from_token", "is_original_qwen3_reranker", "method"),
    *("dtype", "torch_dtype", "max_position_embeddings", "original_max_position_embeddings"),
)
# transformers has these for every model, and they change nothing that it computes in inference.
_HARMLESS = (
    *("bos_token_id", "label2id", "use_cache", "attention_dropout", "initializer_range"),
    *("attn_implementation", "_attn_implementation", "auto_map", "transformers_version"),
    *("output_attentions", "output_hidden_states", "return_dict"),
)
# These are merged into the rope, so a family that has one may never ask for them.
_OLDER_ROPE = ("rope_scaling", "rope_theta", "partial_rotary_factor")


def check_overrides(
    overrides: Mapping[str, Any], stored: Mapping[str, Any], read: Collection[str]
) -> None:
    """`stored` is the config without them, and `read` the paths that the family asked for."""
    for key in overrides:
        if "." in key:
            raise ConfigError(f"--hf-overrides sets {key!r}. In JSON, nest one object in another.")
    known = {*_keys(stored), *accounted_for(read)}
    for key in _keys(overrides):
        if key not in known:
            nested = (path for path in sorted(known) if path.endswith(f".{key}"))
            near = [*nested, *difflib.get_close_matches(key, sorted(known), 1)]
            raise ConfigError(
                f"--hf-overrides sets {key!r}, which is not in this model's config, and would "
                f"have no effect. {f'Did you mean {near[0]!r}?' if near else 'Leave it out.'}"
            )


def accounted_for(read: Collection[str]) -> set[str]:
    """The keys that are honoured or harmless, given the paths that the family asked for."""
    known = {*(path.removeprefix("text_config.") for path in read), *_READ_ELSEWHERE, *_HARMLESS}
    return known | {*_OLDER_ROPE} if "rope_parameters" in known else known


def _keys(config: Mapping[str, Any]) -> Iterator[str]:
    """The language model's count as the top level's."""
    for key, value in config.items():
        if key == "text_config" and isinstance(value, dict):
            yield from _keys(value)
        elif key == "vision_config" and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in value)
        else:
            yield key
