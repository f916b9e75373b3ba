"""Finds the family that a checkpoint names, here or in another package, and builds it."""

from __future__ import annotations

import importlib
import math
import os
import re
import sys
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from selfright.config import EngineConfig
from selfright.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from selfright.models.interface import Model
    from selfright.models.settings import Settings
    from selfright.models.source import Source
    from selfright.weights.checkpoint import Checkpoint

    Family = Callable[[Source], Model]

ENTRY_POINT_GROUP = "selfright.models"

# Each architecture's class, and the model_type that stands for it in a config that names none.
_BUILT_IN = {
    "DeepseekV3ForCausalLM": ("deepseek_v3:DeepseekV3", "deepseek_v3"),
    "GPT2LMHeadModel": ("gpt2:GPT2", "gpt2"),
    "Gemma3ForCausalLM": ("gemma3:Gemma3", "gemma3_text"),
    "Gemma3ForConditionalGeneration": ("gemma3:Gemma3", "gemma3"),
    "LlamaForCausalLM": ("llama:Llama", "llama"),
    "MistralForCausalLM": ("mistral:Mistral", "mistral"),
    "OPTForCausalLM": ("opt:OPT", "opt"),
    "Phi3ForCausalLM": ("phi3:Phi3", "phi3"),
    "Qwen2ForCausalLM": ("qwen2:Qwen2", "qwen2"),
    "Qwen3ForCausalLM": ("qwen3:Qwen3", "qwen3"),
    "Qwen3MoeForCausalLM": ("qwen3:Qwen3Moe", "qwen3_moe"),
    "Qwen3_5ForCausalLM": ("qwen3_5:Qwen3_5", "qwen3_5_text"),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5:Qwen3_5", "qwen3_5"),
    "Qwen3_5MoeForCausalLM": ("qwen3_5:Qwen3_5Moe", "qwen3_5_moe_text"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5:Qwen3_5Moe", "qwen3_5_moe"),
}


class ModelRegistry:
    """Families from other packages. The worker is a fresh process, so they travel by name."""

    _registered: ClassVar[dict[str, str]] = {}

    @classmethod
    def register_model(cls, model_arch: str, model_cls: type | str) -> None:
        """Serves checkpoints that name `model_arch` with a class, or with "module:Class"."""
        if not isinstance(model_arch, str) or not isinstance(model_cls, type | str):
            raise TypeError('register_model takes a name, and a class or "module:Class".')
        if isinstance(model_cls, type):
            model_cls = f"{model_cls.__module__}:{model_cls.__qualname__}"
        if model_cls.startswith("__main__:") or "<locals>" in model_cls:
            raise ConfigError(
                f"The model runs in a separate process, which cannot import {model_cls}. Define "
                "the class at the top level of a module, not in the script or in a function."
            )
        if not re.fullmatch(r"[\w.]+:[\w.]+", model_cls):
            raise ConfigError(f'Expected "module:Class" for {model_arch}, not {model_cls!r}.')
        cls._registered[model_arch] = model_cls

    @classmethod
    def get_supported_archs(cls) -> list[str]:
        return sorted({*_BUILT_IN, *_entry_points(), *cls._registered})

    @classmethod
    def attach(cls, config: EngineConfig) -> EngineConfig:
        """`config`, with what a worker needs to import the classes registered in this process."""
        if not cls._registered:
            return config
        return msgspec.structs.replace(
            config,
            model_classes={**cls._registered, **config.model_classes},
            model_class_path=tuple(os.path.abspath(folder) for folder in sys.path),
        )


def build_model(checkpoint: Checkpoint, config: EngineConfig, max_model_len: int) -> Model:
    """Checks the checkpoint's settings, and the name and shape of each tensor. Loads nothing."""
    from selfright.models.source import Source

    name = check_architecture(checkpoint, config)
    sys.path.extend(folder for folder in config.model_class_path if folder not in sys.path)
    source = Source(checkpoint, config, max_model_len)
    model = _import_family(name)(source)
    checkpoint.check_all_used(ignore=source.ignored)
    return model


def check_architecture(checkpoint: Checkpoint, config: EngineConfig) -> str:
    """The "module:Class" of the checkpoint's family. Imports no family."""
    architectures = _architectures(checkpoint)
    for architecture in architectures:
        name = (
            config.model_classes.get(architecture)
            or _built_in(architecture)
            or _entry_points().get(architecture)
        )
        if name:
            return name
    named = ", ".join(architectures) or f"model_type {checkpoint.config.get('model_type')!r}"
    raise CheckpointError(
        f"The architecture in config.json ({named}) is not supported. The known ones are "
        f"{', '.join(ModelRegistry.get_supported_archs())}. "
        "Another package can add one with ModelRegistry.register_model."
    )


def context_limit(checkpoint: Checkpoint) -> int:
    """The longest context that the model was made for."""
    from selfright.models.rope import RopeSettings

    settings = _text_settings(checkpoint)
    length = settings.size(
        "n_positions" if settings.has("n_positions") else "max_position_embeddings"
    )
    rope = RopeSettings(settings)
    if rope.kind == "yarn":
        return math.ceil(rope.original_length * rope.factor)
    already_stretched = any(name.startswith("Gemma3") for name in _architectures(checkpoint))
    if rope.kind == "linear" and not already_stretched:
        return math.ceil(length * rope.factor)
    return length


def default_context(checkpoint: Checkpoint) -> int:
    """The context to aim for when the user names none.

    Long-rope's long factors cost quality on short texts, so they wait to be asked for. Then
    fitting the context to memory, which only shortens it, never changes the factors.
    """
    from selfright.models.rope import RopeSettings

    limit = context_limit(checkpoint)
    rope = RopeSettings(_text_settings(checkpoint))
    return min(limit, rope.original_length) if rope.kind == "longrope" else limit


def _text_settings(checkpoint: Checkpoint) -> Settings:
    from selfright.models.settings import text_settings

    name = next(filter(None, map(_built_in, _architectures(checkpoint))), None)
    defaults = getattr(_import_family(name), "defaults", {}) if name else {}
    return text_settings(checkpoint.config, defaults)


def _architectures(checkpoint: Checkpoint) -> list[str]:
    from selfright.models.settings import Settings

    model_type = checkpoint.config.get("model_type")
    implied = [name for name, (_, kind) in _BUILT_IN.items() if kind == model_type]
    return Settings(checkpoint.config).items("architectures", str, []) or implied


def _built_in(architecture: str) -> str | None:
    return f"selfright.models.{_BUILT_IN[architecture][0]}" if architecture in _BUILT_IN else None


def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def _import_family(name: str) -> Family:
    module, _, attribute = name.partition(":")
    try:
        found: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The model class {name} cannot be imported: {error}") from error
    family: Family = found
    return family
