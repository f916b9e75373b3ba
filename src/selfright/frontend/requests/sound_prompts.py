"""The sound in a prompt, and requests for a model that reads it in a placeholder's place."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from selfright.frontend.requests.preparation import Preparer
from selfright.protocol.config import EngineConfig
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.protocol.errors import RequestError
from selfright.protocol.messages import Image, Ready
from selfright.text.tokenization.tokenizer import Tokenizer


def prompt_sound(given: Any, longest: int, config: EngineConfig) -> bytes:
    """Its float32 samples."""
    from selfright.media.sound import as_floats, load_sound

    if isinstance(given, list) and len(given) == 1:
        (given,) = given
    samples = load_sound(given, config.max_audio_seconds, "audio")
    if len(samples) > longest:
        raise RequestError(
            f"The audio lasts {len(samples) / SAMPLE_RATE:,.1f} s, and a prompt holds "
            f"{longest / SAMPLE_RATE:g} s. LLM.transcribe takes any length.",
            "audio",
        )
    return as_floats(samples).tobytes()


class SoundInPromptPreparer(Preparer):
    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        super().__init__(config, ready, tokenizer)
        assert ready.sound_geometry is not None
        self.geometry = ready.sound_geometry

    def _attach_images(
        self, tokens: list[int], parts: Mapping[str, Any]
    ) -> tuple[list[int], list[Image]]:
        data, placeholder = parts.get("multi_modal_data"), self.geometry.placeholder
        if not isinstance(data, Mapping) or set(data) != {"audio"}:
            return super()._attach_images(tokens, parts)
        if (count := tokens.count(placeholder)) != 1:
            raise RequestError(
                f"The prompt must hold the audio's placeholder (token {placeholder}) once, and "
                f"holds it {count} times.",
                "prompt",
            )
        samples = prompt_sound(data["audio"], self.geometry.longest, self._config)
        start, width = tokens.index(placeholder), len(samples) // 4
        length = self.geometry.tokens(width)
        sound = Image(start, length, 1, width, samples, sha256(samples).digest())
        return tokens[:start] + [placeholder] * length + tokens[start + 1 :], [sound]
