"""Takes apart the bytes of quantised blocks. Each argument is [blocks, bytes]."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from selfright.ops.matrices import Floats, Rows

Bytes = NDArray[np.uint8]


def half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def fields(packed: Bytes, run: int, bits: int) -> Bytes:
    """A run of bytes holds one run of values in its lowest bits, the next above it, and so on."""
    word = np.dtype(f"<u{min(run, 8)}")
    words = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)[0]
    found = np.empty((len(words), 8 // bits, words.shape[1]), word)
    for index in range(8 // bits):
        found[:, index] = words >> word.type(index * bits) & mask
    return found.view(np.uint8).reshape(len(packed), -1)


def per_block(codes: NDArray[Any], scales: NDArray[Any], factors: NDArray[Any]) -> Rows:
    """Codes, in words of any size, under signed bytes for scales and a factor for each block."""
    return Rows(codes.view(np.uint8), scales.astype(np.int8), None, factors)
