"""Finds the family that a checkpoint names, here or in another package, and builds it.

The front end imports this module, so a family is imported only when it is asked for.
"""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from selfright.models.override_check import check_overrides
from selfright.models.pooling.spec import PoolingSpec, pooling_spec
from selfright.models.settings import Settings, noting_keys, split_architecture, text_settings
from selfright.models.unread_settings import check_unread
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from selfright.models.interface import Model
    from selfright.models.source import Source
    from selfright.models.transformer import Transformer
    from selfright.weights.checkpoint import Checkpoint

    Family = Callable[[Source], Model]

ENTRY_POINT_GROUP = "selfright.models"
_POOLING_HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification")

_BUILT_IN = (
    "bart:Bart",
    "bert:Bert",
    "bert:Roberta",
    "deepseek_v3:DeepseekV3",
    "deepseek_v32:DeepseekV32",
    "deepseek_v32:GlmMoeDsa",
    "deepseek_v3:KimiK25",
    "distilbert:DistilBert",
    "gemma3:Gemma3",
    "gemma4:Gemma4",
    "gemma4:Gemma4Unified",
    "glm4:Glm",
    "glm4:Glm4",
    "glm4:Glm4Moe",
    "glm4:Glm4MoeLite",
    "gpt2:GPT2",
    "gpt_oss:GptOss",
    "granite:Granite",
    "granite_hybrid:GraniteMoeHybrid",
    "idefics3:Idefics3",
    "lfm2:Lfm2",
    "lfm2:Lfm2Moe",
    "lfm3:Lfm3",
    "llama:Llama",
    "llama4:Llama4",
    "mimo_v2:MiMoV2Flash",
    "minimax_m2:MiniMaxM2",
    "ministral3:Ministral3",
    "mistral:Mistral",
    "mixtral:Mixtral",
    "modernbert:ModernBert",
    "mpnet:MPNet",
    "nemotron_h:NemotronH",
    "muse_glimmer:MuseGlimmer",
    "olmo:Olmo2",
    "olmo:Olmo3",
    "opt:OPT",
    "phi3:Phi3",
    "qwen2:Qwen2",
    "qwen3:Qwen3",
    "qwen3:Qwen3Moe",
    "qwen3_5:Qwen3_5",
    "qwen3_5:Qwen3_5Moe",
    "qwen3_asr:Qwen3ASR",
    "qwen3_next:Qwen3Next",
    "qwen_vl:Qwen2_5VL",
    "qwen_vl:Qwen3VL",
    "qwen_vl:Qwen3VLMoe",
    "rotary_bert:Gte",
    "rotary_bert:NomicBert",
    "smollm3:SmolLM3",
    "t5:T5",
    "whisper:Whisper",
)
# Widely used families that are not built in, and what each would need.
_LACKING = {
    **dict.fromkeys(("DeepseekV4", "DeepseekV41"), "compressed attention and hyper-connections"),
    "Glm5Next": "Kimi delta attention and hyper-connections",
    "KimiK3": "Kimi delta attention and attention residuals",
    **dict.fromkeys(("MiniMaxM3", "MiniMaxM3Sparse"), "block-sparse attention"),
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
        built_in = ("".join(form) for family in _families() for form in _forms(family))
        return sorted({*built_in, *_entry_points(), *cls._registered})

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


def read_checkpoint(
    path: str | os.PathLike[str],
    load_format: str = "auto",
    hf_overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """A folder, a config alone, or a GGUF file of any family that declares a layout."""
    from selfright.weights.checkpoint import Checkpoint

    layouts = (family.gguf for family in _families() if family.gguf)
    return Checkpoint(path, load_format, hf_overrides, layouts)


def build_model(checkpoint: Checkpoint, config: EngineConfig, max_model_len: int) -> Model:
    """Checks the checkpoint's settings, and the name and shape of each tensor. Loads nothing."""
    from selfright.models.source import Source

    name = check_architecture(checkpoint, config)
    with noting_keys() as read:
        source = Source(checkpoint, config, max_model_len, pooling_of(checkpoint, config))
        model = _import_family(name, config)(source)
    if name.startswith("selfright."):  # another package's family may read the config in any way
        check_overrides(checkpoint.overrides, checkpoint.stored_config, read)
        # A model that is cut short for a trial may lose every layer that reads some key.
        if "num_hidden_layers" not in checkpoint.overrides:
            family, _ = _family_and_settings(checkpoint, config)
            stated = text_settings(checkpoint.config, {})
            check_unread(stated, read, family.inert_settings, max_model_len)
    if source.pooling and model.pooler is None:
        raise ConfigError(f"{name} cannot pool. Pass --runner generate.")
    checkpoint.check_all_used(ignore=source.ignored)
    return model


def check_architecture(checkpoint: Checkpoint, config: EngineConfig) -> str:
    """The "module:Class" of the checkpoint's family. Imports none of another package."""
    architectures = _architectures(checkpoint.config)
    for architecture in architectures:
        if name := config.model_classes.get(architecture):
            return name
        if family := _built_in(architecture):
            return f"{family.__module__}:{family.__name__}"
        if name := _entry_points().get(architecture):
            return name
    named = ", ".join(architectures) or f"model_type {checkpoint.config.get('model_type')!r}"
    built_in = (name for family in _families() for name in family.architectures)
    known = sorted({*built_in, *_entry_points(), *config.model_classes})
    lacking = _LACKING.get(split_architecture(named)[0])
    cause = f": it needs {lacking}, which Selfright lacks" if lacking else ""
    raise CheckpointError(
        f"The architecture in config.json ({named}) is not supported{cause}. The known ones are "
        f"{', '.join(known)}, and their embedding and classification forms. "
        "Another package can add one with ModelRegistry.register_model."
    )


def family_of(checkpoint: Checkpoint, config: EngineConfig) -> type[Transformer]:
    return _family_and_settings(checkpoint, config)[0]


def pooling_of(checkpoint: Checkpoint, config: EngineConfig) -> PoolingSpec | None:
    """None if the model is to generate."""
    family, settings = _family_and_settings(checkpoint, config)
    if family.has_encoder:
        if config.runner == "pooling" or config.convert != "auto":
            raise ConfigError("An encoder-decoder model cannot pool. Drop --runner and --convert.")
        return None
    return pooling_spec(checkpoint.path, checkpoint.config, config, family.is_encoder(settings))


def context_limit(checkpoint: Checkpoint, config: EngineConfig | None = None) -> int:
    """The longest context that the model was made for."""
    family, settings = _family_and_settings(checkpoint, config or _default_config(checkpoint))
    return family.context_limit(settings)


def default_context(checkpoint: Checkpoint, config: EngineConfig | None = None) -> int:
    """The context to aim for when the user names none.

    Long-rope's long factors cost quality on short texts, so they wait to be asked for. Then
    fitting the context to memory, which only shortens it, never changes the factors.
    """
    from selfright.models.blocks.rope import RopeSettings

    config = config or _default_config(checkpoint)
    family, settings = _family_and_settings(checkpoint, config)
    limit = family.context_limit(settings)
    pooling = pooling_of(checkpoint, config)
    if pooling and None in pooling.inputs.lengths:
        limit = min(limit, max(pooling.inputs.lengths.values()))
    rope = RopeSettings(family.rope_settings(settings))
    return min(limit, rope.original_length) if rope.kind == "longrope" else limit


def _default_config(checkpoint: Checkpoint) -> EngineConfig:
    return ModelRegistry.attach(EngineConfig(model=str(checkpoint.path)))


def _family_and_settings(
    checkpoint: Checkpoint, config: EngineConfig
) -> tuple[type[Transformer], Settings]:
    """A family that is no Transformer declares what the one it replaces does, or what most do."""
    from selfright.models.transformer import Transformer

    family: Any = _import_family(check_architecture(checkpoint, config), config)
    if not (isinstance(family, type) and issubclass(family, Transformer)):
        family = next(filter(None, map(_built_in, _architectures(checkpoint.config))), Transformer)
    return family, family.settings_of(checkpoint.config)


def _architectures(config: Mapping[str, Any]) -> list[str]:
    """Those that the config names, or else the one that its model_type implies."""
    return Settings(config).items("architectures", str, []) or [
        family.architectures[0]
        for family in _families()
        if config.get("model_type") in family.model_types
    ]


def _built_in(architecture: str) -> type[Transformer] | None:
    form = split_architecture(architecture)
    return next((family for family in _families(form[0]) if form in _forms(family)), None)


def _forms(family: type[Transformer]) -> Iterator[tuple[str, str]]:
    if family.has_encoder:  # it only generates
        yield from map(split_architecture, family.architectures)
        return
    for stem, head in map(split_architecture, family.architectures):
        yield from ((stem, each) for each in (head, *_POOLING_HEADS))


def _families(first: str = "") -> Iterator[type[Transformer]]:
    """Each is imported as it is reached. `first` names the class to start with."""
    for entry in sorted(_BUILT_IN, key=lambda entry: not entry.endswith(f":{first}")):
        yield pkgutil.resolve_name(f"selfright.models.{entry}")


def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def _import_family(name: str, config: EngineConfig) -> Family:
    sys.path.extend(folder for folder in config.model_class_path if folder not in sys.path)
    try:
        family: Family = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"The model class {name} cannot be imported: {error}") from error
    return family
