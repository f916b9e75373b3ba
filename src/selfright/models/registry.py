"""Finds the family that a checkpoint names, here or in another package, and builds it."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from selfright.models.architectures import architecture_names, built_in_class, built_in_names
from selfright.models.override_check import check_overrides
from selfright.models.pooling.spec import pooling_spec
from selfright.models.settings import Settings, noting_keys, text_settings
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from selfright.models.interface import Model
    from selfright.models.shard import Shard
    from selfright.models.source import Source
    from selfright.models.transformer import Transformer
    from selfright.weights.checkpoint import Checkpoint

    Family = Callable[[Source], Model]

ENTRY_POINT_GROUP = "selfright.models"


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
        return sorted({*built_in_names(), *_entry_points(), *cls._registered})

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


def build_model(
    checkpoint: Checkpoint, config: EngineConfig, max_model_len: int, shard: Shard | None = None
) -> Model:
    """Checks the checkpoint's settings, and the name and shape of each tensor. Loads nothing."""
    from selfright.models.source import Source

    name = check_architecture(checkpoint, config)
    with noting_keys() as read:
        source = Source(checkpoint, config, max_model_len, pooling_spec(checkpoint, config))
        model = _import_family(name, config)(source)
    if name.startswith("selfright."):  # another package's family may read the config in any way
        check_overrides(checkpoint.overrides, checkpoint.stored_config, read)
    if source.pooling and model.pooler is None:
        raise ConfigError(f"{name} cannot pool. Pass --runner generate.")
    checkpoint.check_all_used(ignore=source.ignored)
    if shard is None or shard.is_whole:
        return model
    from selfright.models.sharding import shard_model

    return shard_model(model, shard)


def check_architecture(checkpoint: Checkpoint, config: EngineConfig) -> str:
    """The "module:Class" of the checkpoint's family. Imports no family."""
    architectures = architecture_names(checkpoint.config)
    for architecture in architectures:
        name = (
            config.model_classes.get(architecture)
            or built_in_class(architecture)
            or _entry_points().get(architecture)
        )
        if name:
            return name
    named = ", ".join(architectures) or f"model_type {checkpoint.config.get('model_type')!r}"
    known = sorted({*built_in_names(main_only=True), *_entry_points(), *config.model_classes})
    raise CheckpointError(
        f"The architecture in config.json ({named}) is not supported. The known ones are "
        f"{', '.join(known)}, and their embedding and classification forms. "
        "Another package can add one with ModelRegistry.register_model."
    )


def context_limit(checkpoint: Checkpoint, config: EngineConfig | None = None) -> int:
    """The longest context that the model was made for."""
    family, settings = _family_and_settings(checkpoint, config or _default_config(checkpoint))
    return family.context_limit(settings)


def default_context(checkpoint: Checkpoint, config: EngineConfig | None = None) -> int:
    """The context to aim for when the user names none.

    Long-rope's long factors cost quality on short texts, so they wait to be asked for. Then
    fitting the context to memory, which only shortens it, never changes the factors.
    """
    from selfright.models.rope import RopeSettings

    config = config or _default_config(checkpoint)
    family, settings = _family_and_settings(checkpoint, config)
    limit = family.context_limit(settings)
    pooling = pooling_spec(checkpoint, config)
    if pooling and None in pooling.inputs.lengths:
        limit = min(limit, max(pooling.inputs.lengths.values()))
    rope = RopeSettings(settings)
    return min(limit, rope.original_length) if rope.kind == "longrope" else limit


def _default_config(checkpoint: Checkpoint) -> EngineConfig:
    return ModelRegistry.attach(EngineConfig(model=str(checkpoint.path)))


def _family_and_settings(
    checkpoint: Checkpoint, config: EngineConfig
) -> tuple[type[Transformer], Settings]:
    """A family that is no Transformer states its context as the one it replaces, or as most do."""
    from selfright.models.transformer import Transformer

    family: Any = _import_family(check_architecture(checkpoint, config), config)
    if not (isinstance(family, type) and issubclass(family, Transformer)):
        name = next(filter(None, map(built_in_class, architecture_names(checkpoint.config))), None)
        family = _import_family(name, config) if name else Transformer
    return family, text_settings(checkpoint.config, family.defaults)


def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def _import_family(name: str, config: EngineConfig) -> Family:
    sys.path.extend(folder for folder in config.model_class_path if folder not in sys.path)
    module, _, attribute = name.partition(":")
    try:
        found: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The model class {name} cannot be imported: {error}") from error
    family: Family = found
    return family
