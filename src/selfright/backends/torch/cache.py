"""The two kinds of memory that outlast a step: paged rows and state slots."""

from __future__ import annotations

import math

import numpy as np
import torch

_FLOAT16_MAX = 65504.0


def _untouched(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    """Zeros that take no memory until they are written, which torch.zeros does not offer."""
    return torch.from_numpy(np.zeros(shape, dtype))


class PagedRows:
    """One layer's keys, values or latents: [heads, width] a token, at cache precision.

    A token's place is its page times the page size, plus its offset in the page.
    """

    def __init__(self, heads: int, width: int, dtype: str) -> None:
        self._shape = (heads, width)
        self._dtype = dtype
        self.allocate(0)

    @property
    def token_bytes(self) -> int:
        heads, width = self._shape
        return heads * (width * np.dtype(self._dtype).itemsize + 4 * (self._dtype == "int8"))

    def allocate(self, tokens: int) -> None:
        self._values = _untouched((tokens, *self._shape), self._dtype)
        if self._dtype == "int8":
            self._scales = _untouched((tokens, self._shape[0], 1), "float32")

    def write(self, places: torch.Tensor, rows: torch.Tensor) -> None:
        rows = rows.float()
        if self._dtype == "float16":
            rows = rows.clamp(-_FLOAT16_MAX, _FLOAT16_MAX)
        elif self._dtype == "int8":
            scales = rows.abs().amax(-1, keepdim=True) / 127
            self._scales[places] = scales
            rows = torch.where(scales > 0, rows / scales, 0).round()
        self._values[places] = rows.to(self._values.dtype)

    def read(self, places: torch.Tensor) -> torch.Tensor:
        rows = self._values[places].double()
        return rows * self._scales[places] if self._dtype == "int8" else rows


class StateSlots:
    """One layer's recurrent state, in float32."""

    def __init__(self, *shape: int) -> None:
        self._shape = shape
        self.allocate(0)

    @property
    def slot_bytes(self) -> int:
        return 4 * math.prod(self._shape)

    def allocate(self, slots: int) -> None:
        self._values = _untouched((slots, *self._shape), "float32")

    def read(self, slot: int) -> torch.Tensor:
        if slot < 0:
            return torch.zeros(self._shape, dtype=torch.float64)
        return self._values[slot].double()

    def write(self, slot: int, state: torch.Tensor) -> None:
        if slot >= 0:
            self._values[slot] = state
