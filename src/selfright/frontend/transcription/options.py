"""What is asked of a transcription."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from selfright.protocol import checks


@dataclass(frozen=True, kw_only=True)
class TranscriptionOptions:
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None  # that is spoken; None detects it
    languages: Sequence[str] = ()  # those to detect it among
    prompt: str = ""  # text that might have come before: it sets the spelling and the style
    timestamps: Literal["segment", "word"] | None = None
    temperature: float = 0.0  # at 0, a piece that goes wrong is tried again at higher ones
    sampling: Mapping[str, Any] = field(default_factory=dict)  # other fields of SamplingParams
    priority: int = 0
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        if self.task not in ("transcribe", "translate"):
            raise checks.invalid("task", "transcribe or translate", self.task)
        if self.timestamps not in (None, "segment", "word"):
            raise checks.invalid("timestamps", "segment, word or None", self.timestamps)
        checks.instance("prompt", self.prompt, str)
        checks.instance("language", self.language or "", str)
        checks.texts("languages", self.languages)
