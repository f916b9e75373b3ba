"""Decodes sound files with PyAV. A client chooses the bytes, so run `decode` bounded."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from selfright.ops.matrices import Floats
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.protocol.errors import RequestError

# No playlist is among these, and no protocol is allowed: a file cannot have another one opened.
_OPTIONS = {
    "format_whitelist": "wav,mp3,mov,ogg,flac,matroska,aac,aiff,mpeg",
    "protocol_whitelist": "none",
}
_KINDS = {
    (0, b"RIFF"): "WAV",
    (0, b"ID3"): "MP3",
    (4, b"ftyp"): "MP4",
    (0, b"OggS"): "Ogg",
    (0, b"fLaC"): "FLAC",
    (0, b"\x1aE\xdf\xa3"): "WebM",
}
_HEAD_BYTES = 1 << 16
_LONGEST_OGG_PAGE = 65_307
_UNKNOWN_WAV_BYTES = 0x7FFF_0000  # a program that writes to a pipe states this size or more
_DAMAGED_PACKETS = 2  # a tag at an MP3's end, or a stream joined in mid-frame
_SLACK_SECONDS = 0.5  # encoders pad


class _Refused(Exception):
    """Its message goes on from the field's name."""


def decode(path: Path, output: str, most_seconds: float, field: str) -> None:
    """Writes the first sound track to `output`: int16, mono, at SAMPLE_RATE."""
    try:
        with _opened(path) as file, open(output, "wb") as samples:
            _convert(file, samples, most_seconds)
    except _Refused as refusal:
        raise RequestError(f"{field} {refusal}.", field) from None


def resampled(samples: Floats, rate: int) -> Floats:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
    frame.sample_rate = rate
    parts = [part.to_ndarray()[0] for part in _at_our_rate([frame], "flt")]
    return np.concatenate([np.zeros(0, np.float32), *parts])


def _opened(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise _Refused(f"is not a regular file: {path}")
        return path.open("rb")
    except OSError as error:
        raise _Refused(f"cannot be read: {error.strerror}: {path}") from None


def _convert(file: BinaryIO, samples: BinaryIO, most_seconds: float) -> None:
    head = file.read(_HEAD_BYTES)
    if not head:
        raise _Refused("is empty")
    kind = next((name for (at, mark), name in _KINDS.items() if head.startswith(mark, at)), None)
    _check_size(file, kind, head)
    file.seek(0)
    count = 0
    try:
        with av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise _Refused("has no sound track")
            stated = _stated_seconds(container, head)
            _check_length(stated, most_seconds)
            for frame in _at_our_rate(_frames(container), "s16"):
                count += frame.samples
                _check_length(count / SAMPLE_RATE, most_seconds)
                samples.write(memoryview(frame.planes[0])[: 2 * frame.samples])
    except av.FFmpegError as error:
        if kind or count:
            cause = f"{kind or 'sound'} file: {error.strerror}"
            raise _Refused(f"is a truncated or damaged {cause}") from None
        kinds = ", ".join(_KINDS.values())
        raise _Refused(f"is not sound in a known format ({kinds}, M4A, AAC or AIFF)") from None
    if (seconds := count / SAMPLE_RATE) < stated - _SLACK_SECONDS:
        raise _Refused(f"is truncated: it states {stated:,.1f} s, and holds {seconds:,.1f} s")
    if not count:
        raise _Refused("holds no sound: it has no samples, or is truncated")


def _check_length(seconds: float, most_seconds: float) -> None:
    if seconds > most_seconds:
        raise _Refused(
            f"lasts at least {seconds:,.1f} s; the limit is {most_seconds:,g} s "
            "(--max-audio-seconds)"
        )


def _check_size(file: BinaryIO, kind: str | None, head: bytes) -> None:
    """FFmpeg takes the length of these two from the bytes that are there."""
    size = stated = file.seek(0, os.SEEK_END)
    if kind == "WAV" and (riff := int.from_bytes(head[4:8], "little")) < _UNKNOWN_WAV_BYTES:
        stated = riff  # not counting its own header, which some programs count twice
    elif kind == "Ogg":
        start = file.seek(max(size - _LONGEST_OGG_PAGE, 0))
        before, mark, page = file.read().rpartition(b"OggS\0")
        if mark:  # the rest of the page's header ends in a table of its segments' sizes
            segments = int.from_bytes(page[21:22], "little")
            stated = start + len(before) + 27 + segments + sum(page[22 : 22 + segments])
    if size < stated:
        raise _Refused(f"is truncated: it has {size:,} bytes of at least {stated:,}")


def _stated_seconds(container: Any, head: bytes) -> float:
    """0 where the file states none: FFmpeg's guess from the bit rate may be far off."""
    stream, name = container.streams.audio[0], container.format.name
    counts_frames = any(tag in head for tag in (b"Xing\0\0\0", b"Info\0\0\0", b"VBRI\0"))
    if name in ("aac", "mpeg") or (name == "mp3" and not counts_frames):
        return 0.0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    whole = (container.duration or 0) - max(container.start_time or 0, 0)
    return float(whole / av.time_base) if len(container.streams) == 1 else 0.0


def _frames(container: Any) -> Iterator[Any]:
    stream, damaged = container.streams.audio[0], 0
    if stream.codec_context is None:
        raise _Refused("has a sound track in a codec that FFmpeg lacks")
    stream.codec_context.thread_count = 1
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            damaged += 1
            if damaged > _DAMAGED_PACKETS:
                raise


def _at_our_rate(frames: Iterable[Any], format: str) -> Iterator[Any]:
    """Files that were joined may change their rate or channels on the way."""
    resampler, form = None, None
    for frame in frames:
        frame.pts = None
        if (own := (frame.sample_rate, frame.format.name, frame.layout.name)) != form:
            yield from resampler.resample(None) if resampler else ()
            resampler, form = av.AudioResampler(format, "mono", SAMPLE_RATE), own
        assert resampler is not None
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()
