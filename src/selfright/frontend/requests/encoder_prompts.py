"""Requests for an encoder-decoder model, whose prompt is the encoder's unless it has two parts."""

from __future__ import annotations

import dataclasses
import reprlib
from array import array
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from selfright.frontend.requests.generation import GenerationRequest
from selfright.frontend.requests.preparation import CheckedParams, Preparer
from selfright.frontend.requests.prompts import (
    as_sequence,
    checked_tokens,
    empty_prompt,
    need_tokenizer,
    prompt_parts,
)
from selfright.frontend.requests.sound_prompts import SoundInPromptPreparer, prompt_sound
from selfright.frontend.requests.whisper_tokens import WhisperTokens
from selfright.inputs import PromptType
from selfright.protocol.config import EngineConfig
from selfright.protocol.encoder_decoder import EncoderInput
from selfright.protocol.errors import CheckpointError, ConfigError, RequestError
from selfright.protocol.messages import Ready
from selfright.sampling_params import SamplingParams
from selfright.text.tokenization.tokenizer import Tokenizer

_PARTS = ("encoder_prompt", "decoder_prompt")


class _TwoPartPreparer(Preparer):
    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        super().__init__(config, ready, tokenizer)
        assert ready.encoder_limits is not None
        self.limits = ready.encoder_limits

    def _decoder_tokens(self, parts: Mapping[str, Any]) -> list[int]:
        if (given := parts.get("prompt_token_ids")) is None:
            given = parts["prompt"] and self._encode(parts["prompt"], False, None)
        given = as_sequence(given or [])
        self._check_length(len(given))
        return checked_tokens(given, self._vocab_size) if given else []

    def _request(
        self, tokens: list[int], salt: Any, checked: CheckedParams, **common: Any
    ) -> GenerationRequest:
        if checked.params.truncate_prompt_tokens is not None:  # that is for the encoder's
            whole = dataclasses.replace(checked.params, truncate_prompt_tokens=None)
            checked = dataclasses.replace(checked, params=whole)
        prompt: Any = {"prompt_token_ids": tokens, "cache_salt": salt}
        request = super().prepare(prompt, checked, False, **common)
        size = self.generation.decoder.no_repeat_ngram_size or 0
        request.sampling = replace(request.sampling, no_repeat_ngram=size)
        return request


class TextToTextPreparer(_TwoPartPreparer):
    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        super().__init__(config, ready, tokenizer)
        self._start = self.generation.decoder.start_tokens
        if not self._start or max(self._start) >= self._vocab_size:
            raise CheckpointError(
                "This model's decoder_start_token_id or forced_bos_token_id is missing, or is no "
                "token's id. Set it with --override-generation-config."
            )

    def prepare(
        self, prompt: PromptType, checked: CheckedParams, add_special_tokens: bool, **common: Any
    ) -> GenerationRequest:
        encoder, decoder = _two_parts(prompt)
        parts, begun = prompt_parts(encoder), prompt_parts(decoder or "")
        read = self._encoder_tokens(parts, checked.params, add_special_tokens)
        tokens = self._decoder_tokens(begun)
        if tokens[:1] != self._start[:1]:  # BART's own text may begin with its second token
            tokens = self._start + tokens[tokens[:1] == self._start[1:] :]
        request = self._request(tokens, parts.get("cache_salt"), checked, **common)
        digest = sha256(array("i", read).tobytes()).digest()
        request.encoder_input = EncoderInput(len(read), digest, tokens=read)
        request.encoder_prompt = parts.get("prompt") and str(parts["prompt"])
        request.prompt, request.opens_text = begun.get("prompt") or None, tokens == self._start
        return request

    def _encoder_tokens(
        self, parts: Mapping[str, Any], params: SamplingParams, add_special_tokens: bool
    ) -> list[int]:
        limit, side = self.limits.length, params.truncation_side or "left"
        kept = limit if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if parts.get("prompt_token_ids") is not None:
            given = as_sequence(parts["prompt_token_ids"])
            if kept:
                given = given[:kept] if side == "right" else given[-kept:]
        elif not parts["prompt"]:
            raise empty_prompt()
        elif kept and kept <= limit:
            tokenizer = need_tokenizer(self._tokenizer, "prompt")
            given = tokenizer.encode_within(
                parts["prompt"], kept, add_special_tokens, "prompt", side
            )
        else:
            given = self._encode(parts["prompt"], add_special_tokens, None)
        if len(given) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the prompt has "
                f"{len(given)} tokens. Shorten it, or set truncate_prompt_tokens.",
                "prompt",
                "context_length_exceeded",
            )
        return checked_tokens(given, self._vocab_size)


class SpeechPreparer(_TwoPartPreparer):
    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        super().__init__(config, ready, tokenizer)
        if tokenizer is None:
            raise ConfigError("A speech model needs its tokenizer: drop --skip-tokenizer-init.")
        self.tokens = WhisperTokens(tokenizer, self.generation.decoder, self._vocab_size)

    def prepare(
        self, prompt: PromptType, checked: CheckedParams, add_special_tokens: bool, **common: Any
    ) -> GenerationRequest:
        if checked.sampling.grammar is not None or checked.params.truncate_prompt_tokens:
            field = "structured_outputs" if checked.sampling.grammar else "truncate_prompt_tokens"
            raise RequestError(f"A speech model does not take {field}.", field)
        encoder, decoder = _two_parts(prompt)
        parts = _sound_parts(encoder)
        if decoder is not None and (parts.get("prompt") or parts.get("prompt_token_ids")):
            raise RequestError("This encoder reads no text: put it in decoder_prompt.", "prompt")
        data = prompt_sound(parts["multi_modal_data"]["audio"], self.limits.samples, self._config)
        heard = EncoderInput(self.limits.length, sha256(data).digest(), samples=data)
        begun = parts if decoder is None else prompt_parts(decoder)
        tokens = self._decoder_tokens(begun)
        if self.tokens.start not in tokens:
            is_earlier = tokens[:1] == [self.tokens.earlier_text]
            tokens.insert(len(tokens) if is_earlier else 0, self.tokens.start)
        request = self._request(tokens, parts.get("cache_salt"), checked, **common)
        request.sampling = replace(request.sampling, speech=self.tokens.rules_after(tokens))
        request.encoder_input, request.prompt = heard, begun.get("prompt") or None
        return request


def preparer_for(ready: Ready) -> type[Preparer]:
    """Of a model that generates."""
    if ready.encoder_limits is None:
        return SoundInPromptPreparer if ready.sound_geometry else Preparer
    return SpeechPreparer if ready.encoder_limits.samples else TextToTextPreparer


def _two_parts(prompt: Any) -> tuple[Any, Any]:
    if not isinstance(prompt, Mapping) or "encoder_prompt" not in prompt:
        return prompt, None
    for key, value in prompt.items():
        if key not in _PARTS and value is not None:
            raise RequestError(
                f"A prompt in two parts cannot take {reprlib.repr(key)}: put it in encoder_prompt.",
                "prompt",
            )
    return prompt["encoder_prompt"], prompt.get("decoder_prompt")


def _sound_parts(prompt: Any) -> Mapping[str, Any]:
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if not isinstance(data, Mapping) or set(data) != {"audio"}:
        raise RequestError(
            "This model turns speech into text. Send a recording to /v1/audio/transcriptions or "
            'LLM.transcribe, or give a prompt {"audio": (samples, rate)} as its multi_modal_data.',
            "prompt",
        )
    return prompt_parts({"prompt": ""} | dict(prompt), "multi_modal_data")
