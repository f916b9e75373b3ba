"""The two kinds of memory that outlast a step: paged rows and state slots.

`read` and `write` are the reference's, and deal in CPU tensors wherever the memory is.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from selfright.ops.recording import Paged, State

_FLOAT16_MAX = 65504.0


def _zeros(shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
    if device != "cpu":
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
    # NumPy's zeros take no memory until they are written.
    return torch.from_numpy(np.zeros(shape, dtype))


class PagedRows:
    """One layer's keys, values or latents: [heads, width] a token, at cache precision.

    A token's place is its page times the page size, plus its offset in the page.
    """

    paged = True

    def __init__(self, heads: int, width: int, dtype: str) -> None:
        self._shape = (heads, width)
        self._dtype = dtype
        self.allocate(0)

    @property
    def entry_bytes(self) -> int:
        heads, width = self._shape
        return heads * (width * np.dtype(self._dtype).itemsize + 4 * (self._dtype == "int8"))

    def allocate(self, tokens: int, device: str = "cpu") -> None:
        self.values = _zeros((tokens, *self._shape), self._dtype, device)
        scaled = self._dtype == "int8"
        self.scales = _zeros((tokens, self._shape[0], 1), "float32", device) if scaled else None

    def write(self, places: torch.Tensor, rows: torch.Tensor) -> None:
        rows = rows.float().to(self.values.device)
        if self._dtype == "float16":
            rows = rows.clamp(-_FLOAT16_MAX, _FLOAT16_MAX)
        elif self.scales is not None:
            scales = rows.abs().amax(-1, keepdim=True) / 127
            self.scales[places] = scales
            rows = torch.where(scales > 0, rows / scales, 0).round()
        self.values[places] = rows.to(self.values.dtype)

    def read(self, places: torch.Tensor) -> torch.Tensor:
        rows = self.values[places].double()
        return (rows if self.scales is None else rows * self.scales[places]).cpu()


class StateSlots:
    """One layer's recurrent state, in float32."""

    paged = False

    def __init__(self, *shape: int) -> None:
        self._shape = shape
        self.allocate(0)

    @property
    def entry_bytes(self) -> int:
        return 4 * math.prod(self._shape)

    def allocate(self, slots: int, device: str = "cpu") -> None:
        self.values = _zeros((slots, *self._shape), "float32", device)

    def read(self, slot: int) -> torch.Tensor:
        if slot < 0:
            return torch.zeros(self._shape, dtype=torch.float64)
        return self.values[slot].double().cpu()

    def write(self, slot: int, state: torch.Tensor) -> None:
        if slot >= 0:
            self.values[slot].copy_(state)


def layers_for(cache: Paged | State, dtype: str) -> list[PagedRows] | list[StateSlots]:
    """Keys and then values, or the one array that a latent or a state is."""
    if isinstance(cache, State):
        return [StateSlots(*cache.shape)]
    widths = filter(None, (cache.key_dim, cache.value_dim))
    return [PagedRows(cache.heads, width, dtype) for width in widths]
