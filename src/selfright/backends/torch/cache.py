"""The two kinds of memory that outlast a step: paged rows and state slots.

`read` and `write` are the reference's, and deal in CPU tensors wherever the memory is.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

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

    A token's place is its page times its table's stride and the page size, plus its offset.
    """

    def __init__(self, heads: int, width: int, dtype: str, table: int) -> None:
        self.table = table
        self.width = heads * width
        self._dtype = dtype
        self.values = _zeros((0, heads, width), dtype, "cpu")
        self.scales = _zeros((0, heads, 1), "float32", "cpu") if dtype == "int8" else None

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


class _Part(NamedTuple):
    """A layer's values or scales, and where they lie."""

    layer: PagedRows
    name: str
    array: tuple[str, int, int]  # its type, its numbers a token, and which of its like it is
    neighbours: int  # the parts that come before this one in each of the array's pages


class CacheLayers:
    """The layers of all of a back end's programs.

    A page belongs to one table at a time, so layers of different tables lie in the same arrays.
    Where one table's rows are a half or a third of another's, so many of its layers share each page
    of an array, and that is its stride.
    """

    def __init__(self, page_size: int, dtype: str) -> None:
        self.page_size = page_size
        self.pages = self.states = 0
        self.strides: dict[int, int] = {}  # by table
        self._dtype = dtype
        self._paged: dict[str, list[PagedRows]] = {}
        self._states: list[StateSlots] = []

    def declare(self, cache: Paged | State) -> list[PagedRows] | list[StateSlots]:
        """Keys and then values, or the one array that a latent or a state is."""
        if isinstance(cache, State):
            self._states.append(StateSlots(*cache.shape))
            return self._states[-1:]
        widths = filter(None, (cache.key_dim, cache.value_dim))
        layers = [PagedRows(cache.heads, width, self._dtype, cache.table) for width in widths]
        return self._paged.setdefault(cache.name, layers)

    @property
    def page_bytes(self) -> int:
        arrays = {part.array for part in self._parts()}
        return self.page_size * sum(np.dtype(dtype).itemsize * width for dtype, width, _ in arrays)

    @property
    def state_bytes(self) -> int:
        return sum(layer.entry_bytes for layer in self._states)

    def allocate(self, pages: int, states: int, device: str = "cpu") -> None:
        self.pages, self.states, self.strides = pages, states, self._strides()
        for slots in self._states:
            slots.allocate(max(states, 1), device)
        arrays = {}
        for layer, name, array, neighbours in self._parts():
            if array not in arrays:
                arrays[array] = _zeros((pages * self.page_size * array[1],), array[0], device)
            row = getattr(layer, name).shape[1:]
            rows = arrays[array].view(pages * self.page_size * self.strides[layer.table], *row)
            setattr(layer, name, rows[neighbours * self.page_size :])

    def _strides(self) -> dict[int, int]:
        widths: dict[int, int] = {}
        for keys, *_ in self._paged.values():
            widths[keys.table] = max(keys.width, widths.get(keys.table, 0))
        return {table: max(widths.values()) // width for table, width in widths.items()}

    def _parts(self) -> list[_Part]:
        parts, strides, placed = [], self._strides(), Counter[tuple[int, str, int]]()
        for layer in (layer for layers in self._paged.values() for layer in layers):
            for name, dtype in (("values", self._dtype), ("scales", "float32")):
                if (tensor := getattr(layer, name)) is not None:
                    stride, width = strides[layer.table], math.prod(tensor.shape[1:])
                    number, neighbours = divmod(placed[layer.table, dtype, width], stride)
                    placed[layer.table, dtype, width] += 1
                    parts.append(_Part(layer, name, (dtype, width * stride, number), neighbours))
        return parts
