"""What a checkpoint, and the options that override it, say about how to generate."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfright.config import EngineConfig
from selfright.errors import ConfigError, RequestError
from selfright.log import get_logger
from selfright.messages import Ready
from selfright.sampling_params import SamplingParams

logger = get_logger(__name__)

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_PARAMETERS = {name: name for name in (*_SAME_NAME, *_PENALTIES)} | {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]  # by the names in SamplingParams
    end_tokens: frozenset[int]
    max_tokens: int | None  # for every request; only the operator can set one, not a checkpoint

    @classmethod
    def settle(cls, config: EngineConfig, ready: Ready, eos: int | None) -> GenerationConfig:
        """`eos` is the tokenizer's end token."""
        chosen = _read_folder(config) | config.override_generation_config
        inherited = ready.generation_config if config.generation_config == "auto" else {}
        defaults = _defaults(inherited | chosen)
        for key in config.override_generation_config.keys() - {*_PARAMETERS, "eos_token_id"}:
            logger.info("%r in --override-generation-config has no effect.", key)
        if defaults:
            logger.info("Sampling defaults from the generation config: %s.", defaults)

        model = ready.model_config
        sources = (model, model.get("text_config") or {}, ready.generation_config, chosen)
        listed = [eos, *(source.get("eos_token_id") for source in sources)]
        end_tokens = frozenset(
            token
            for entry in listed
            for token in (entry if isinstance(entry, list) else [entry])
            if isinstance(token, int) and 0 <= token < ready.vocab_size
        )
        ceiling = defaults.get("max_tokens") if "max_new_tokens" in chosen else None
        return cls(defaults, end_tokens, ceiling)


def check_options(config: EngineConfig) -> None:
    """Refuses a bad option now, rather than once the weights have loaded."""
    _defaults(_read_folder(config) | config.override_generation_config)


def _read_folder(config: EngineConfig) -> dict[str, Any]:
    if config.generation_config in ("auto", "vllm"):
        return {}
    file = Path(config.generation_config) / "generation_config.json"
    try:
        settings = json.loads(file.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{file} cannot be read: {error}. --generation-config takes auto, vllm, or a folder "
            "that holds a generation_config.json."
        ) from None
    return settings


def _defaults(settings: dict[str, Any]) -> dict[str, Any]:
    given = {
        name: settings[key] for key, name in _PARAMETERS.items() if settings.get(key) is not None
    }
    try:
        checked = SamplingParams(**given)
    except RequestError as error:
        raise ConfigError(
            f"The generation config is invalid: {error} Correct it with "
            "--override-generation-config, or ignore it with --generation-config vllm."
        ) from None
    return {name: getattr(checked, name) for name in given}
