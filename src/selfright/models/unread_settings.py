"""Refuses a key of config.json that would change the results, and that the family never read.

A mechanism with weights of its own shows as tensors that nobody asked for. One without, such as a
window or a multiplier, shows only here. Configs also gather keys from the tools that trained them,
so an unknown key is judged by the words in its name.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from selfright.models.override_check import accounted_for
from selfright.models.settings import Settings
from selfright.system.log import get_logger

logger = get_logger(__name__)


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words.split())})s?($|_)", re.IGNORECASE)


_MATHEMATICS = _any_word("""
    attention attn qk qkv kv head sink window chunk sparse causal bidirectional index
    rope rotary alibi position theta norm layernorm eps epsilon scale scaling scalar multiplier
    factor alpha beta mup cap softcap softcapping clip clamp limit bias act activation gate gating
    layer residual parallel logit embed embedding mlp ffn conv expert moe router routing
    topk scoring
""")
_TRAINING = _any_word("""
    dropout pdrop drop loss init initializer jitter mtp nextn summary pooler classifier
    implementation impl flash upcast dtype token_id token_index
""")
_EXPERTS = _any_word("expert moe router routing routed topk scoring")
_HARMLESS = (
    "_*",  # transformers' own notes
    *("output_router_logits", "num_logits_to_keep", "chunk_size_feed_forward"),
    *("*head_dim", "num_key_value_heads", "*intermediate_size*"),  # each tensor's shape is checked
)


def check_unread(settings: Settings, read: Collection[str], inert: Sequence[str]) -> None:
    """`read` has the paths that the family asked for, and `inert` its own harmless patterns."""
    for key in _unread(settings, accounted_for(read), inert):
        if changes_results(key):
            raise settings.error(
                key,
                "Selfright does not implement this setting for this architecture. Use another "
                f"model, or pass --hf-overrides '{{\"{key}\": null}}' and accept that the results "
                "may differ",
            )
        logger.debug("%r in config.json has no effect.", key)


def changes_results(key: str) -> bool:
    harmless = _TRAINING.search(key) or any(fnmatchcase(key, each) for each in _HARMLESS)
    return bool(_MATHEMATICS.search(key)) and not harmless


def _unread(settings: Settings, known: Collection[str], inert: Sequence[str]) -> Iterator[str]:
    """Those that are set. Null, false, zero and nothing all switch a mechanism off."""
    has_experts = any("experts" in key for key in known)
    for key, value in settings.values.items():
        if not value or key in known or any(fnmatchcase(key, pattern) for pattern in inert):
            continue
        if _EXPERTS.search(key) and not has_experts:
            continue
        if key == "sliding_window" and "layer_types" in known:  # which gave no layer a window
            continue
        if (
            key == "layer_types"
            and isinstance(value, list)
            and all(x == "full_attention" for x in value)
        ):
            continue
        yield key
