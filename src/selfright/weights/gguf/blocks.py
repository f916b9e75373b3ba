"""GGUF's tensor types, as our own formats. No weight changes its value on the way.

A quantised row is a run of blocks. Each function takes [blocks, block bytes], and gives the
blocks' unsigned values, and the scale and offset of each group in them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from selfright.ops.matrices import Affine, Dense, Floats, Rows

Bytes = NDArray[np.uint8]
_Parts = tuple[NDArray[Any], Floats, Floats]


@dataclass(frozen=True)
class TensorType:
    name: str
    block: int  # weights
    block_bytes: int
    format: Dense | Affine
    unpack: Callable[[Bytes], _Parts] | None = None

    def rows(self, data: Bytes, inputs: int) -> Rows:
        if self.unpack is None:
            dtype = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[self.name]
            return Rows(data.view(dtype).reshape(-1, inputs))
        with np.errstate(invalid="ignore"):  # a damaged scale shows up as non-finite logits
            values, scales, offsets = self.unpack(data.reshape(-1, self.block_bytes))
        values = values.reshape(-1, inputs)
        return Rows(values, scales.reshape(len(values), -1), offsets.reshape(len(values), -1))


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _fields(packed: Bytes, run: int, bits: int) -> Bytes:
    """A run of bytes holds one run of values in its lowest bits, the next above it, and so on."""
    words = np.ascontiguousarray(packed).view("<u8").reshape(-1, run // 8)
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1))
    fields = np.empty((len(words), 8 // bits, run // 8), "<u8")
    for index in range(8 // bits):
        fields[:, index] = words >> np.uint64(index * bits) & mask
    return fields.view(np.uint8).reshape(len(packed), -1)


def _five_bits(packed: Bytes) -> Bytes:
    high = np.unpackbits(packed[:, :4].ravel(), bitorder="little").reshape(-1, 32)
    return _fields(packed[:, 4:], 16, 4) | high * np.uint8(16)


def _centred(values: NDArray[Any], scales: Floats, zero: int) -> _Parts:
    return values, scales, scales * np.float32(-zero)


def _q4_0(blocks: Bytes) -> _Parts:
    return _centred(_fields(blocks[:, 2:], 16, 4), _half(blocks, 0), 8)


def _q4_1(blocks: Bytes) -> _Parts:
    return _fields(blocks[:, 4:], 16, 4), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Bytes) -> _Parts:
    return _centred(_five_bits(blocks[:, 2:]), _half(blocks, 0), 16)


def _q5_1(blocks: Bytes) -> _Parts:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: Bytes) -> _Parts:
    return _centred(blocks[:, 2:] ^ np.uint8(0x80), _half(blocks, 0), 128)


def _k_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """Eight 6-bit scales and minima in 12 bytes. The last four borrow the first four's top bits."""

    def six_bits(first: Bytes, low: NDArray[Any]) -> Floats:
        return np.hstack([first & 63, low | first >> 6 << 4]).astype(np.float32)

    shared = blocks[:, 12:16]
    scales, minima = six_bits(blocks[:, 4:8], shared & 15), six_bits(blocks[:, 8:12], shared >> 4)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q4_k(blocks: Bytes) -> _Parts:
    return _fields(blocks[:, 16:], 32, 4), *_k_scales(blocks)


def _q5_k(blocks: Bytes) -> _Parts:
    values = _fields(blocks[:, 48:], 32, 4) | _fields(blocks[:, 16:48], 32, 1) * np.uint8(16)
    return values, *_k_scales(blocks)


def _q6_k(blocks: Bytes) -> _Parts:
    values = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) * np.uint8(16)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8).astype(np.float32)
    return _centred(values, scales, 32)


# By the number that a file gives each.
TYPES = {
    0: TensorType("F32", 1, 4, Dense("float32")),
    1: TensorType("F16", 1, 2, Dense("float16")),
    30: TensorType("BF16", 1, 2, Dense("bfloat16")),
    8: TensorType("Q8_0", 32, 34, Affine(8, 32, compact=True), _q8_0),
    2: TensorType("Q4_0", 32, 18, Affine(4, 32, compact=True), _q4_0),
    3: TensorType("Q4_1", 32, 20, Affine(4, 32), _q4_1),
    6: TensorType("Q5_0", 32, 22, Affine(8, 32, compact=True), _q5_0),
    7: TensorType("Q5_1", 32, 24, Affine(8, 32), _q5_1),
    12: TensorType("Q4_K", 256, 144, Affine(4, 32), _q4_k),
    13: TensorType("Q5_K", 256, 176, Affine(8, 32), _q5_k),
    14: TensorType("Q6_K", 256, 210, Affine(8, 16), _q6_k),
}


def type_name(number: int) -> str:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return str(names.get(number, f"number {number}"))
