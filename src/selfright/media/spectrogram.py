"""The log-mel spectrogram that Whisper was trained on."""

from __future__ import annotations

from functools import cache

import numpy as np

from selfright.ops.matrices import Floats
from selfright.protocol.encoder_decoder import SAMPLE_RATE

HOP = 160  # samples from one frame to the next
WINDOW = 400
_LEAST_POWER = 1e-10
_DECADES = 8  # of power that are kept, below the loudest
_FRAMES_AT_ONCE = 128  # few enough to stay in cache
# Times its length, by which the transform divides: NumPy keeps to float32 only if it does.
_HANN = (WINDOW * np.hanning(WINDOW + 1)[:-1]).astype(np.float32)


def log_mel(samples: Floats, frames: int, bands: int) -> Floats:
    """[frames, bands], of the samples followed by silence."""
    heard = min(frames, (len(samples) + WINDOW // 2) // HOP + 1)
    padded = np.pad(
        np.pad(samples, (0, max(frames * HOP - len(samples), 0))), WINDOW // 2, "reflect"
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:heard]
    power = np.empty((WINDOW // 2 + 1, heard), np.float32)
    for start in range(0, heard, _FRAMES_AT_ONCE):
        spectrum = np.fft.rfft(windows[start : start + _FRAMES_AT_ONCE] * _HANN, norm="forward")
        power[:, start : start + _FRAMES_AT_ONCE] = (spectrum.real**2 + spectrum.imag**2).T
    mel = np.zeros((bands, frames), np.float32)
    # Not a matrix product: the BLAS library's threads and tiles would reach the bits.
    for band, (bins, weights) in enumerate(_filters(bands)):
        mel[band, :heard] = (power[bins] * weights).sum(axis=0)
    levels = np.log10(np.maximum(mel, _LEAST_POWER))
    scaled: Floats = (np.maximum(levels, levels.max() - _DECADES) + 4) / 4
    return scaled.T


@cache
def _filters(bands: int) -> list[tuple[slice, Floats]]:
    """Triangles of equal area on Slaney's scale, which is linear to 1 kHz and then logarithmic."""
    knee, step = 15.0, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(SAMPLE_RATE / 2 / 1000) / step, bands + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp(step * (mels - knee)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    filters = []
    for low, peak, high in np.lib.stride_tricks.sliding_window_view(edges, 3):
        bins = slice(*np.searchsorted(hertz, [low, high]))
        weights = np.interp(hertz[bins], [low, peak, high], [0, 2 / (high - low), 0])
        filters.append((bins, weights.astype(np.float32)[:, None]))
    return filters
