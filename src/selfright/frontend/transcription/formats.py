"""A transcript as plain text, as subtitles, or as the JSON of OpenAI's API."""

from __future__ import annotations

import html
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from selfright.outputs import Transcript, TranscriptSegment
from selfright.text.languages import NAMES


def as_text(transcript: Transcript) -> str:
    return f"{transcript.text}\n"


def as_srt(transcript: Transcript) -> str:
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(transcript.segments, 1)
    )


def as_vtt(transcript: Transcript) -> str:
    cues = (
        f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"
        for segment in transcript.segments
    )
    return "WEBVTT\n\n" + "".join(cues)


TEXT_FORMATS = {"text": as_text, "srt": as_srt, "vtt": as_vtt}


def as_verbose_json(transcript: Transcript, task: str, kinds: Collection[str]) -> dict[str, Any]:
    """`kinds` has "segment", "word", or both."""
    code = "en" if task == "translate" else transcript.language or "unknown"
    reply: dict[str, Any] = {
        "task": task,
        "language": NAMES.get(code, code),
        "duration": transcript.duration,
        "text": transcript.text,
    }
    if "word" in kinds:
        reply["words"] = [asdict(word) for word in transcript.words]
    if "segment" in kinds:
        reply["segments"] = _plain(transcript.segments)
    return reply


def _plain(segments: Sequence[TranscriptSegment]) -> list[dict[str, Any]]:
    ours = ("logprobs", "words")
    return [{k: v for k, v in vars(segment).items() if k not in ours} for segment in segments]


def _line(segment: TranscriptSegment) -> str:
    """A blank line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: TranscriptSegment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
