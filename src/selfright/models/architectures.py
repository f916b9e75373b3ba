"""The built-in families, by the names that config.json gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from selfright.models.settings import Settings

# By the stem of an architecture's name: its class, and the model_types that imply it.
_FAMILIES = {
    "Bert": ("bert:Bert", "bert"),
    "DeepseekV3": ("deepseek_v3:DeepseekV3", "deepseek_v3"),
    "GPT2": ("gpt2:GPT2", "gpt2"),
    "Gemma3": ("gemma3:Gemma3", "gemma3", "gemma3_text"),
    "Llama": ("llama:Llama", "llama"),
    "Mistral": ("mistral:Mistral", "mistral"),
    "OPT": ("opt:OPT", "opt"),
    "Phi3": ("phi3:Phi3", "phi3"),
    "Qwen2": ("qwen2:Qwen2", "qwen2"),
    "Qwen3": ("qwen3:Qwen3", "qwen3"),
    "Qwen3Moe": ("qwen3:Qwen3Moe", "qwen3_moe"),
    "Qwen3_5": ("qwen3_5:Qwen3_5", "qwen3_5", "qwen3_5_text"),
    "Qwen3_5Moe": ("qwen3_5:Qwen3_5Moe", "qwen3_5_moe", "qwen3_5_moe_text"),
    "Roberta": ("bert:Roberta", "roberta"),
    "XLMRoberta": ("bert:Roberta", "xlm-roberta"),
}
ENCODERS = ("Bert", "Roberta", "XLMRoberta")
_MULTIMODAL = ("Gemma3", "Qwen3_5", "Qwen3_5Moe")
_NAME = re.compile(r"(.*?)(?:Text)?(LMHeadModel|Model|For[A-Z]\w*)")


def architecture_names(config: Mapping[str, Any]) -> list[str]:
    """Those that the config names, or else the one that its model_type implies."""
    kind = config.get("model_type")
    implied = [stem + _suffixes(stem)[0] for stem, row in _FAMILIES.items() if kind in row[1:]]
    return Settings(config).items("architectures", str, []) or implied


def split_architecture(name: str) -> tuple[str, str]:
    """Its family and its kind of head: "Bert" and "ForSequenceClassification"."""
    match = _NAME.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def built_in_class(name: str) -> str | None:
    stem, suffix = split_architecture(name)
    known = stem in _FAMILIES and suffix in _suffixes(stem)
    return f"selfright.models.{_FAMILIES[stem][0]}" if known else None


def built_in_names(main_only: bool = False) -> list[str]:
    return [
        stem + suffix
        for stem in _FAMILIES
        for suffix in _suffixes(stem)[: 1 if main_only else None]
    ]


def _suffixes(stem: str) -> list[str]:
    """The family's main form comes first."""
    pooling = ["Model", "ForSequenceClassification"]
    if stem in ENCODERS:
        return [*pooling, "ForMaskedLM"]
    generating = "LMHeadModel" if stem == "GPT2" else "ForCausalLM"
    return [generating, *pooling, *["ForConditionalGeneration"] * (stem in _MULTIMODAL)]
