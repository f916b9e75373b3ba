"""The IQ1, IQ2 and IQ3 tensor types, in which one index names a point of a grid: 4 or 8 weights.

Each weight of a point is one of a few levels, so it becomes a code of its own. A code's lowest bit
is its sign, or in IQ1 the direction of its shift. The grids are the gguf package's.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from selfright.ops.matrices import Rows
from selfright.weights.gguf.bits import Bytes, fields, half, per_block


def _signed(*sizes: int) -> tuple[int, ...]:
    return tuple(size * sign for size in sizes for sign in (1, -1))


IQ1 = (-7, -9, 1, -1, 9, 7)  # eighths: -1, 0 and 1, each an eighth up or down
IQ2 = _signed(8, 25, 43)
IQ3_XXS = _signed(4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S = _signed(*range(1, 16, 2))

_ONES = np.uint64(0x0101010101010101)
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_EIGHT_SIGNS = _BITS.view("<u8").ravel()  # a byte for each bit
# Seven signs are stored, and the eighth makes the minuses even.
_SEVEN_SIGNS = _EIGHT_SIGNS[np.arange(128) | (_BITS[:128].sum(axis=1, dtype=int) & 1) << 7]


@functools.cache
def _grid(name: str) -> NDArray[Any]:
    """Each point as one word, with a code in each byte."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    points = kind.grid.reshape(kind.grid_shape)
    codes = 2 * np.searchsorted(kind.grid_map, points)
    words: NDArray[Any] = codes.astype(np.uint8).view(f"<u{points.shape[1]}").ravel()
    return words


def _codes(name: str, indices: NDArray[Any], lowest_bits: NDArray[Any]) -> NDArray[Any]:
    eights = _grid(name).take(indices).reshape(len(indices), -1).view("<u8")
    return np.asarray(eights | lowest_bits.reshape(eights.shape))


def _words(packed: Bytes, dtype: str) -> NDArray[Any]:
    return np.ascontiguousarray(packed).view(dtype)


def _four_fields(words: NDArray[Any], bits: int) -> NDArray[Any]:
    shifted = words[..., None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype)
    return np.asarray(shifted & (1 << bits) - 1).reshape(len(words), -1)


def _with_high_bits(low: Bytes, high: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(low | high.astype(np.uint16) << 8)


def iq1_s(blocks: Bytes) -> Rows:
    words = _words(blocks[:, 34:], "<u2")  # four indices' high bits, a scale, and the shift
    indices = _with_high_bits(blocks[:, 2:34], _four_fields(words, 3))
    codes = _codes("IQ1_S", indices, np.repeat(words >> 15, 4).astype("<u8") * _ONES)
    return per_block(codes, 2 * (words >> 12 & 7) + 1, half(blocks, 0) / 8)


def iq1_m(blocks: Bytes) -> Rows:
    nibbles = fields(blocks[:, 32:48], 1, 4)
    indices = _with_high_bits(blocks[:, :32], nibbles & 7)
    codes = _codes("IQ1_S", indices, (nibbles >> 3).astype("<u8") * _ONES)
    words = _words(blocks[:, 48:], "<u2")  # four scales, and a quarter of the factor
    quarters = words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
    factors = half(quarters.sum(axis=1, dtype="<u2", keepdims=True).view(np.uint8), 0)
    return per_block(codes, 2 * _four_fields(words, 3) + 1, factors / 8)


def iq2_xxs(blocks: Bytes) -> Rows:
    groups = blocks[:, 2:].reshape(-1, 8, 8)
    words = _words(groups[..., 4:], "<u4")[..., 0]  # four runs of signs, and a scale
    codes = _codes("IQ2_XXS", groups[..., :4], _SEVEN_SIGNS.take(_four_fields(words, 7)))
    return per_block(codes, 2 * (words >> 28) + 1, half(blocks, 0) / 8)


def iq2_xs(blocks: Bytes) -> Rows:
    words = _words(blocks[:, 2:66], "<u2")
    codes = _codes("IQ2_XS", words & 511, _SEVEN_SIGNS.take(words >> 9))
    return per_block(codes, 2 * fields(blocks[:, 66:], 1, 4) + 1, half(blocks, 0) / 8)


def iq2_s(blocks: Bytes) -> Rows:
    indices = _with_high_bits(blocks[:, 2:34], fields(blocks[:, 66:74], 1, 2))
    codes = _codes("IQ2_S", indices, _EIGHT_SIGNS.take(blocks[:, 34:66]))
    return per_block(codes, 2 * fields(blocks[:, 74:], 1, 4) + 1, half(blocks, 0) / 8)


def iq3_xxs(blocks: Bytes) -> Rows:
    words = _words(blocks[:, 66:], "<u4")  # four runs of signs, and a scale
    codes = _codes("IQ3_XXS", blocks[:, 2:66], _SEVEN_SIGNS.take(_four_fields(words, 7)))
    return per_block(codes, 2 * (words >> 28) + 1, half(blocks, 0) / 4)


def iq3_s(blocks: Bytes) -> Rows:
    indices = _with_high_bits(blocks[:, 2:66], fields(blocks[:, 66:74], 1, 1))
    codes = _codes("IQ3_S", indices, _EIGHT_SIGNS.take(blocks[:, 74:106]))
    return per_block(codes, 2 * fields(blocks[:, 106:], 1, 4) + 1, half(blocks, 0))
