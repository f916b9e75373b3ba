"""The keys of a generation config that only an encoder-decoder model reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from selfright.protocol.errors import ConfigError
from selfright.system.log import get_logger

logger = get_logger(__name__)

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# They say what the model is, not how to sample, so --generation-config does not set them aside.
_OF_THE_MODEL = (
    *("decoder_start_token_id", "forced_bos_token_id", "begin_suppress_tokens"),
    *("is_multilingual", "max_initial_timestamp_index"),
)
_OF_SAMPLING = ("language", "forced_decoder_ids", "no_repeat_ngram_size", "min_length")
# The tokenizer, the worker or the request says the same.
_REPEATED = (
    *("lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id"),
    *("alignment_heads", "task", "return_timestamps"),
)
_WITHOUT_EFFECT = {
    "num_beams": "ask for beam search in a request",
    "forced_eos_token_id": "a reply that reaches its limit keeps its last token",
}


class DecoderSettings(msgspec.Struct, frozen=True):
    KEYS: ClassVar = frozenset((*_OF_THE_MODEL, *_OF_SAMPLING, *_REPEATED, *_WITHOUT_EFFECT))

    decoder_start_token_id: _Count | None = None
    forced_bos_token_id: _Count | None = None
    no_repeat_ngram_size: _Count | None = None
    min_length: _Count | None = None  # with the start tokens
    # Whisper's.
    begin_suppress_tokens: list[_Count] | None = None
    is_multilingual: bool | None = None
    max_initial_timestamp_index: _Count | None = None
    language: str | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None

    @classmethod
    def take(
        cls, settings: Mapping[str, Any], own: Mapping[str, Any]
    ) -> tuple[DecoderSettings, dict[str, Any]]:
        """These, and the rest of `settings`. `own` has the checkpoint's two configs."""
        given = {key: own.get(key) for key in _OF_THE_MODEL} | dict(settings)
        try:
            taken = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"The generation config is invalid: {error}. Correct it with "
                "--override-generation-config."
            ) from None
        for key, instead in _WITHOUT_EFFECT.items():
            if settings.get(key) is not None and (key, settings[key]) != ("num_beams", 1):
                logger.info("%s in the generation config has no effect: %s.", key, instead)
        rest = {key: value for key, value in settings.items() if key not in cls.KEYS}
        if taken.begin_suppress_tokens and own.get("model_type") != "whisper":
            rest["begin_suppress_tokens"] = taken.begin_suppress_tokens  # to be refused
        if (least := (taken.min_length or 0) - len(taken.start_tokens)) > 0:
            rest["min_new_tokens"] = rest.get("min_new_tokens") or least
        return taken, rest

    @property
    def start_tokens(self) -> list[int]:
        """With which the decoder's prompt begins."""
        first, second = self.decoder_start_token_id, self.forced_bos_token_id
        return [] if first is None else [first] if second is None else [first, second]
