"""What crosses between the processes only for an encoder-decoder model."""

from __future__ import annotations

import msgspec

SAMPLE_RATE = 16_000


class EncoderLimits(msgspec.Struct, frozen=True):
    """What the model's encoder takes. It is all that the front end knows of it."""

    length: int  # the most rows in its output
    samples: int = 0  # the longest sound, which is padded to that length; 0 if it reads tokens
    aligns: bool = False  # the model can say where in a sound each token starts


class EncoderInput(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the encoder reads: tokens, or sound. The sequence's own prompt is the decoder's."""

    length: int  # the rows of its output
    digest: bytes
    tokens: list[int] = []
    samples: bytes = b""  # float32, mono, at SAMPLE_RATE


class SpeechRules(msgspec.Struct, frozen=True, kw_only=True):
    """The form of Whisper's output. Text tokens come before `end`, and times after all others."""

    end: int
    # Each of the first tokens is one of these: the language, the task, and that for no times.
    opening: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()  # right after the opening
    first_time: int | None = None  # the token for 0 s; None if the text is to have no times
    latest_start: int | None = None  # the last token that may be the first time
    aligns: bool = False  # it asks for the row of the encoder's output at which each token starts
