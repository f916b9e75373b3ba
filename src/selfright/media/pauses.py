"""Finds silence in a recording, and the pauses at which to cut it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from selfright.media.sound import Samples, as_floats
from selfright.ops.matrices import Floats
from selfright.protocol.encoder_decoder import SAMPLE_RATE

_FRAME = SAMPLE_RATE // 50
_SILENT_PEAK = 5e-4  # 66 dB below full scale: dither, or a muted microphone
_LEAD = SAMPLE_RATE // 5  # of the silence before a sound is kept
_LEAST_SKIPPED = SAMPLE_RATE  # Whisper can say that speech starts this late, but no later
_PAUSE_FRAMES = 15
_SYLLABLE = SAMPLE_RATE // 5
_TAPER = np.hanning(_SYLLABLE).astype(np.float32)
_BAND_EDGES = np.array([100, 500, 1000, 2000, 4000])  # Hz
_LEAST_STEADY_FRAMES = 10
_STEADY_RATIO = 4.0  # 6 dB; syllables swing by several times as much


def pieces(samples: Samples, longest: int) -> Iterator[range]:
    """Runs of at most `longest` samples that hold all but silence and steady noise."""
    start = 0
    while start < len(samples):
        window = as_floats(samples[start : start + longest])
        audible = np.abs(window) > _SILENT_PEAK
        first = int(audible.argmax())
        if not audible[first]:
            start += len(window)
        elif first > _LEAST_SKIPPED:
            start += first - _LEAD
        else:
            length = len(window) if start + longest >= len(samples) else _last_pause(window)
            if not is_steady(window[:length]):
                yield range(start, start + length)
            start += length


def is_steady(samples: Floats) -> bool:
    """Whether what is audible stays as even, in every band, as hiss or hum does.

    Whisper writes sentences for those, and does not doubt them. Speech stands out in some band
    even from noise that is louder than it.
    """
    if len(samples) < _SYLLABLE:
        return False
    frames = np.lib.stride_tricks.sliding_window_view(samples, _SYLLABLE)[:: _SYLLABLE // 2]
    audible = frames[np.abs(frames).max(axis=1) > _SILENT_PEAK]
    spectrum = np.fft.rfft(audible * _TAPER, norm="ortho")
    if len(spectrum) < _LEAST_STEADY_FRAMES:
        return False
    bins = _BAND_EDGES * _SYLLABLE // SAMPLE_RATE
    sums = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, bins, axis=1)[:, :-1]
    power = sums / np.diff(bins) / np.square(_TAPER).mean()  # white noise's is its variance
    usual = np.percentile(power, 10, axis=0)
    return bool((power.max(axis=0) <= _STEADY_RATIO * usual + _SILENT_PEAK**2).all())


def is_a_pause(part: Samples, whole: Samples) -> bool:
    """For a part too short for `is_steady` to judge: whether it is far quieter than the whole."""
    if len(part) > _LEAST_STEADY_FRAMES * _SYLLABLE:
        return False
    return bool(np.abs(as_floats(part)).max() < np.abs(as_floats(whole)).max() / 10)


def _last_pause(window: Floats) -> int:
    """The middle of the quietest stretch in its last third. Of about equal ones, the latest."""
    energy = _energy(window)
    first = 2 * len(energy) // 3
    size = min(_PAUSE_FRAMES, len(energy) - first)
    stretches = np.lib.stride_tricks.sliding_window_view(energy[first:], size).mean(axis=1)
    quiet = np.flatnonzero(stretches <= 2 * stretches.min() + _SILENT_PEAK**2)
    latest = np.split(quiet, np.flatnonzero(np.diff(quiet) > 1) + 1)[-1]
    return (first + int(latest[len(latest) // 2]) + size // 2) * _FRAME


def _energy(samples: Floats) -> Floats:
    """Of each frame's changes from sample to sample, in which rumble and offset count little."""
    changes = np.diff(samples, prepend=samples[:1])
    frames = changes[: len(changes) // _FRAME * _FRAME].reshape(-1, _FRAME)
    energy: Floats = np.square(frames).mean(axis=1)
    return energy
