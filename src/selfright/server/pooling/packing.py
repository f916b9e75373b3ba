"""A vector's numbers as bytes, in each of vLLM's types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from selfright.ops.matrices import Floats

NumberType = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "little", "big"]

# A byte's shift into a float16's place, what that then reads as, and the number of finite sizes.
_FP8 = {"fp8_e4m3": (7, 256, 127), "fp8_e5m2": (8, 1, 124)}


def pack(numbers: Floats, kind: NumberType = "float32", endianness: Endianness = "little") -> bytes:
    """Rounds to the nearest, and ties to even. Eight bits hold a larger number as their largest."""
    import numpy as np  # generation does not need it

    packed: Any
    if kind in _FP8:
        shift, scale, count = _FP8[kind]
        sizes = (np.arange(count, dtype=np.uint16) << shift).view(np.float16).astype(float) * scale
        between = (sizes[:-1] + sizes[1:]) / 2
        low, high = (between.searchsorted(np.abs(numbers), side) for side in ("left", "right"))
        packed = (np.where(low % 2, high, low) + 128 * np.signbit(numbers)).astype(np.uint8)
    elif kind == "bfloat16":
        bits = numbers.view(np.uint32)
        packed = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    else:
        packed = numbers.astype(kind)
    return bytes((packed.byteswap() if endianness == "big" else packed).tobytes())
