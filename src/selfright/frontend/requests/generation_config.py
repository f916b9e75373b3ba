"""What a checkpoint, and the options that override it, say about how to generate."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from selfright.frontend.requests.decoder_settings import DecoderSettings
from selfright.frontend.requests.generation_keys import (
    HARMLESS,
    HONOURED,
    PARAMETERS,
    REFUSED,
    check_supported,
)
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError, RequestError
from selfright.protocol.messages import Ready
from selfright.sampling_params import SamplingParams
from selfright.system.log import get_logger
from selfright.weights.files.layout import end_tokens, read_json, stated_end_tokens

logger = get_logger(__name__)

_FILE = "generation_config.json"
_UNSET_MAX_LENGTH = 20  # transformers' own default, which older releases wrote into every file
_TokenId = Annotated[int, msgspec.Meta(ge=0)]


class _Rules(msgspec.Struct):
    """The keys that have no field in SamplingParams."""

    do_sample: bool | None = None
    max_length: int | None = None
    suppress_tokens: list[_TokenId] | None = None
    bad_words_ids: list[tuple[_TokenId, ...]] | None = None


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]  # by the names in SamplingParams
    end_tokens: frozenset[int]
    max_tokens: int | None  # for every request; only the operator can set one, not a checkpoint
    max_length: int | None = None  # of a prompt and its reply together
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens
    decoder: DecoderSettings = DecoderSettings()  # noqa: RUF009 (it is frozen)

    @classmethod
    def settle(cls, config: EngineConfig, ready: Ready, *eos: int | None) -> GenerationConfig:
        """`eos` has the tokenizer's end tokens."""
        chosen = _chosen(config)
        stated = ready.generation_config or _in_model_config(ready.model_config)
        settings = _merged(stated if config.generation_config == "auto" else {}, chosen)
        decoder = DecoderSettings()
        if ready.encoder_limits:
            configs = ready.model_config | ready.generation_config
            decoder, settings = DecoderSettings.take(settings, configs)
        defaults, rules = _parse(settings)
        if config.skip_tokenizer_init and defaults.pop("stop", None):
            logger.warning("The generation config's stop_strings have no effect with no tokenizer.")
        for key in sorted(settings.keys() - {*HONOURED, *REFUSED, *HARMLESS}):
            logger.warning("%r in the generation config is unknown, and has no effect.", key)
        for key in sorted(config.override_generation_config.keys() & HARMLESS):
            logger.info("%r in --override-generation-config has no effect.", key)
        if defaults:
            logger.info("Sampling defaults from the generation config: %s.", defaults)

        own = end_tokens(ready.model_config, ready.generation_config, config.hf_overrides)
        listed = [*eos, *own, *stated_end_tokens(chosen)]
        ends = frozenset(t for t in listed if t is not None and 0 <= t < ready.vocab_size)
        words = [word for word in rules.bad_words_ids or () if len(word) > 1 or set(word) - ends]
        words += [(token,) for token in rules.suppress_tokens or ()]
        return cls(
            defaults,
            ends,
            defaults.get("max_tokens") if "max_new_tokens" in chosen else None,
            None if rules.max_length == _UNSET_MAX_LENGTH else rules.max_length,
            tuple(word for word in words if max(word) < ready.vocab_size),
            decoder,
        )

    def banned_for(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """A request lifts the ban on a token by asking for it."""
        if not self.banned:
            return ()
        asked = {token for token, bias in (params.logit_bias or {}).items() if bias > 0}
        asked.update(params.allowed_token_ids or ())
        return tuple(word for word in self.banned if len(word) > 1 or word[0] not in asked)

    def default_ceiling(self, params: SamplingParams, prompt_length: int) -> int | None:
        """What max_length leaves for the reply of a request that sets no ceiling itself."""
        room = (self.max_length or 0) - prompt_length
        return max(room, params.min_tokens) if params.max_tokens is None and room > 0 else None


def with_defaults(
    defaults: Mapping[str, Any], given: Mapping[str, Any], max_tokens: int | None = None
) -> dict[str, Any]:
    """SamplingParams' arguments. A default gives way where it would make the request invalid.

    `max_tokens` is for when neither has one. The default `stop` is left to Preparer.check, by
    when any constraint is known.
    """
    merged = {"max_tokens": max_tokens, **defaults, "stop": None, **given}
    least, most = merged.get("min_tokens"), merged.get("max_tokens")
    if isinstance(least, int) and isinstance(most, int) and least > most:
        if "max_tokens" not in given:
            merged["max_tokens"] = least
        elif "min_tokens" not in given:
            merged["min_tokens"] = most
    return merged


def check_options(config: EngineConfig) -> None:
    """Refuses a bad option or a local model's own file now, not once the weights have loaded."""
    chosen, file = _chosen(config), Path(config.model) / _FILE
    stated = read_json(file) if config.generation_config == "auto" and file.is_file() else {}
    _parse({key: value for key, value in chosen.items() if key not in DecoderSettings.KEYS})
    try:
        _parse(_merged(stated, chosen))
    except ConfigError:
        if _is_a_decoder_alone(config):
            raise


def _is_a_decoder_alone(config: EngineConfig) -> bool:
    """Other models read fewer of the keys, or more."""
    from selfright.models.registry import family_of, pooling_of, read_checkpoint

    with suppress(CheckpointError):  # the worker reports it
        checkpoint = read_checkpoint(config.model, "auto", config.hf_overrides)
        is_alone = not family_of(checkpoint, config).has_encoder
        return is_alone and pooling_of(checkpoint, config) is None
    return False


def _in_model_config(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Checkpoints that are older than generation_config.json keep its keys in config.json."""
    return {key: model_config[key] for key in (*HONOURED, *REFUSED) if key in model_config}


def _chosen(config: EngineConfig) -> dict[str, Any]:
    return _merged(_read_folder(config), config.override_generation_config)


def _merged(inherited: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """Choosing a temperature is choosing to sample."""
    if inherited.get("do_sample") is False and chosen.get("temperature") is not None:
        inherited = inherited | {"do_sample": None}
    return inherited | chosen


def _read_folder(config: EngineConfig) -> dict[str, Any]:
    if config.generation_config in ("auto", "vllm"):
        return {}
    file = Path(config.generation_config) / _FILE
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


def _parse(settings: dict[str, Any]) -> tuple[dict[str, Any], _Rules]:
    check_supported(settings)
    given = {
        name: settings[key] for key, name in PARAMETERS.items() if settings.get(key) is not None
    }
    try:
        rules = msgspec.convert(settings, _Rules, strict=False)
        if rules.do_sample is False:
            given["temperature"] = 0.0
        checked = SamplingParams(**with_defaults(given, {"stop": given.get("stop")}))
    except (RequestError, msgspec.ValidationError) as error:
        raise ConfigError(
            f"The generation config is invalid: {str(error).rstrip('.')}. Correct it with "
            "--override-generation-config, or ignore it with --generation-config vllm."
        ) from None
    return {name: getattr(checked, name) for name in given}, rules
