"""Random weights in the format that a config describes, for measuring a model without its files.

They are Gaussian, like trained weights, so they pack as well and keep activations finite. Each
matrix is a window into one repeating pool, so making it costs one copy.
"""

from __future__ import annotations

import functools
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from selfright.ops.matrices import Affine, Coded, Dense, Floats, Format, Fp8, Matrix, Rows, Vector
from selfright.weights.quantized.config import parse_quantization

_POOL = 524_287  # a prime above any vocabulary, so no two rows of a matrix are the same
_DEVIATION = 0.02
_FP8_STEPS = 64  # units of an FP8 value to one standard deviation
_FP4_STEPS = 4  # likewise
# Published checkpoints quantise the layers' projections, but not routers or a vision tower.
_QUANTIZED = re.compile(r"(?!.*vis(ual|ion))(?!.*([._]gate\.weight|_bias)$).*\.(layers|h)\.\d+\.")


class DummyWeights:
    files: tuple[Path, ...] = ()

    def __init__(self, config: dict[str, Any]) -> None:
        self._schemes = parse_quantization(config)
        parts = (config, config.get("text_config") or {})
        named = [part.get(key) for part in parts for key in ("dtype", "torch_dtype")]
        dtype = next(filter(None, named), None)
        self._dense = Dense(dtype if dtype in ("float32", "float16") else "bfloat16")

    def has(self, name: str) -> bool:
        return False

    def unused(self) -> list[str]:
        return []

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool) -> Matrix:
        format = self._format(name, inputs)
        origin = zlib.crc32(name.encode())

        def read(start: int, stop: int) -> Rows:
            count = stop - start
            values = _window(_pool(format), origin + start * inputs, count * inputs)
            values = values.reshape(count, inputs)
            if isinstance(format, Dense):
                return Rows(values)
            shape = (count, -(-inputs // format.group))
            if isinstance(format, Fp8):
                return Rows(values, np.full(shape, _DEVIATION / _FP8_STEPS, np.float32))
            if isinstance(format, Coded):
                ones = np.full(shape, 127 if format.scale == "e8m0" else 0x38, np.uint8)
                factors = np.full((count, 1, 1), _DEVIATION / _FP4_STEPS, np.float32)
                return Rows(values, ones, None, factors)
            scales = np.full(shape, np.float16(_DEVIATION / _steps(format)), np.float32)
            return Rows(values, scales, scales * np.float32(-(1 << format.bits - 1)))

        return Matrix(name, outputs, inputs, format, read)

    def vector(self, name: str, size: int) -> Vector:
        is_gain = name.endswith("weight") and "conv" not in name

        def read() -> Floats:
            noise: Floats = _window(_gaussian(), zlib.crc32(name.encode()), size)
            return noise * np.float32(_DEVIATION) + np.float32(is_gain)

        return Vector(name, size, read)

    def _format(self, name: str, inputs: int) -> Format:
        schemes, module = self._schemes, name.removesuffix(".weight")
        if schemes is None or module in schemes.skipped:
            return self._dense
        if scheme := schemes.named(module) or (schemes.usual if _QUANTIZED.match(name) else None):
            return scheme.format(inputs, compact=self._dense.dtype == "float16")
        return self._dense


def _window(pool: NDArray[Any], start: int, count: int) -> NDArray[Any]:
    window = np.empty(count, pool.dtype)
    done = 0
    while done < count:
        piece = pool[(start + done) % _POOL :][: count - done]
        window[done : done + len(piece)] = piece
        done += len(piece)
    return window


def _steps(format: Affine) -> float:
    """Integer steps to one standard deviation: the range spans three to each side."""
    return (1 << format.bits) / 6


@functools.cache
def _gaussian() -> Floats:
    return np.random.default_rng(0).standard_normal(_POOL, dtype=np.float32)


@functools.cache
def _pool(format: Format) -> NDArray[Any]:
    normal = _gaussian()
    if isinstance(format, Affine):
        levels = 1 << format.bits
        values = np.clip(np.rint(normal * _steps(format)) + levels // 2, 0, levels - 1)
        return np.asarray(values, np.uint8)
    if isinstance(format, Coded):
        distances = np.abs(normal[:, None] * _FP4_STEPS - np.array(format.levels, np.float32))
        return np.asarray(distances.argmin(axis=1), np.uint8)
    if isinstance(format, Fp8):
        # A float16 of 1/256 the value holds the e4m3 bits.
        halves = (np.clip(normal * _FP8_STEPS, -448, 448) / 256).astype(np.float16).view(np.uint16)
        return np.asarray(halves >> 8 & 0x80 | halves >> 7 & 0x7F, np.uint8)
    weights = normal * np.float32(_DEVIATION)
    if format.dtype == "bfloat16":
        return (weights.view(np.uint32) >> 16).astype(np.uint16)
    return weights.astype(format.dtype)
