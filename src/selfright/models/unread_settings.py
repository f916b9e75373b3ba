"""Refuses a key of config.json that would change the results, and that the family never read.

A mechanism with weights of its own shows as tensors that nobody asked for. One without, such as a
window or a multiplier, shows only here. Configs also gather keys from the tools that trained them,
so an unknown key is judged by the words in its name, and by its value.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from selfright.models.override_check import accounted_for
from selfright.models.settings import Settings
from selfright.system.log import get_logger

logger = get_logger(__name__)


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words.split())})s?($|_)", re.IGNORECASE)


# These have no tensors.
_MECHANISMS = _any_word("""
    window sliding swa chunk sparse causal bidirectional loop per_layer layer_type
    rope mrope rotary nope alibi yarn ntk logn theta position_embedding_type
    scale mscale scaling scalar multiplier mup cap softcap softcapping clip clamp limit topk scoring
""")
# A key about one of these may switch such a mechanism on.
_BLOCKS = _any_word("""
    attention attn qk qkv kv sink softmax norm layernorm rmsnorm residual gate gating swiglu logit
    expert moe router routing
""")
# Fine-tunes carry many keys with these words, and only a checkpoint's own code would read them.
_VAGUE = _any_word("""
    head layer embed embedding mlp ffn conv index position parallel act activation factor alpha beta
""")
_EPSILON = re.compile(r"eps(ilon)?$")
_OF_TENSORS = re.compile(r"(^|_)((dim|size)($|_)|(heads|bias)$)")  # each one's shape is checked
_TRAINING = _any_word("""
    dropout pdrop drop loss init initializer jitter noise grad lr lora freeze checkpointing
    recompute mtp nextn summary pooler classifier vision token_id token_index
    implementation impl flash efficient fuse fused fusion upcast fp32 dtype
""")
_HARMLESS = ("_*", "output_router_logits", "num_logits_to_keep", "chunk_size_feed_forward")
_SYNONYMS = (("experts",), ("tok", "token"), ("eps", "epsilon"), ("act", "activation"), ("theta",))
_EXPERTS = _any_word("expert moe router routing routed topk scoring")
_WINDOWS = _any_word("window layer_type")
_MULTIPLIERS = _any_word("scale scaling multiplier factor")
_OF_SCORES = _any_word("attention attn qk query softmax")  # whose usual multiplier is not 1


def check_unread(
    settings: Settings, read: Collection[str], inert: Sequence[str], context: int
) -> None:
    """`read` has the paths that the family asked for, and `inert` its own harmless patterns."""
    values, known = settings.values, accounted_for(read)
    has_own_code = any(name.startswith("AutoModel") for name in _mapping(values, "auto_map"))
    for key in values:
        if key in known or any(fnmatchcase(key, pattern) for pattern in (*inert, *_HARMLESS)):
            continue
        changes, may_change = _judge_name(key)
        if not may_change or _is_off(key, values, known, context) or _repeats(key, values, known):
            logger.debug("%r in config.json has no effect.", key)
        elif changes or has_own_code:
            raise settings.error(
                key,
                "Selfright does not implement this setting for this architecture. Use another "
                f"model, or pass --hf-overrides '{{\"{key}\": null}}' and accept that the results "
                "may differ",
            )
        else:
            _warn(key)


@cache
def _warn(key: str) -> None:
    logger.warning("%r in config.json has no effect on this architecture.", key)


def _judge_name(key: str) -> tuple[bool, bool]:
    """Whether it speaks of the mathematics plainly, and whether it does at all."""
    if _TRAINING.search(key):
        return False, False
    if _MECHANISMS.search(key):
        return True, True
    if _OF_TENSORS.search(key):
        return False, False
    if _EPSILON.search(key):
        return False, True
    plainly = bool(_BLOCKS.search(key))
    return plainly, plainly or bool(_VAGUE.search(key))


def _is_off(key: str, values: Mapping[str, Any], known: Collection[str], context: int) -> bool:
    """Whether its value, or another key's, leaves the model as it is."""
    value = values[key]
    if _EXPERTS.search(key) and not any("experts" in each for each in known):
        return True
    if value is False and key in ("use_rope", "use_rotary", "apply_rope", "norm_topk_prob"):
        return key != "norm_topk_prob" and "rope_parameters" not in known
    if not value or (_WINDOWS.search(key) and values.get("use_sliding_window") is False):
        return True
    if key == "sliding_window":  # a family that reads layer_types gave no layer a window
        return "layer_types" in known or (isinstance(value, int) and value >= context)
    if key == "layer_types":
        return isinstance(value, list) and all(kind == "full_attention" for kind in value)
    is_one = value == 1 and value is not True
    return is_one and bool(_MULTIPLIERS.search(key)) and not _OF_SCORES.search(key)


def _repeats(key: str, values: Mapping[str, Any], known: Collection[str]) -> bool:
    """Whether it is another tool's name for a key that is read: num_experts, n_routed_experts."""
    honoured = {name: values[name] for name in values if name in known}
    return any(
        other == values[key] and key.endswith(endings) and name.endswith(endings)
        for name, other in (honoured | _mapping(honoured, "rope_parameters")).items()
        for endings in _SYNONYMS
    )


def _mapping(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := values.get(key), dict) else {}
