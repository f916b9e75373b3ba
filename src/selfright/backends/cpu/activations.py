"""Recorded tensors, and their places in a program's arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from selfright.backends.cpu import native

_CACHE_LINE_FLOATS = 16


@dataclass(eq=False)
class Buffer:
    width: int
    selected: bool  # it has a row for each of the batch's outputs, not for each token
    merged: int  # this many of those make one row
    offset: int = -1  # in floats, once placed

    @property
    def stride(self) -> int:
        """An odd number of cache lines, so that neighbouring rows fall in different cache sets."""
        return (-(-self.width // _CACHE_LINE_FLOATS) | 1) * _CACHE_LINE_FLOATS


@dataclass(frozen=True, eq=False)
class Tensor:
    buffer: Buffer
    column: int
    width: int

    def columns(self, first: int, width: int) -> Tensor:
        if first < 0 or width < 1 or first + width > self.width:
            raise ValueError(f"a width of {self.width} has no columns {first} to {first + width}")
        return Tensor(self.buffer, self.column + first, width)

    def to_native(self) -> Any:
        buffer = self.buffer
        return native.module.Tensor(
            buffer.offset + self.column, buffer.stride, self.width, buffer.selected, buffer.merged
        )


def place(uses: Sequence[Sequence[Buffer]], max_rows: int, max_outputs: int) -> int:
    """Gives each buffer an offset, and returns the floats needed. `uses` is per operation.

    A buffer's room is reused after its last operation, and only at the same stride, so a small
    step touches just the first rows of a few buffers.
    """
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    size = 0

    def shape(buffer: Buffer) -> tuple[int, int]:
        return (max_outputs if buffer.selected else max_rows) // buffer.merged, buffer.stride

    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.offset >= 0:
                continue
            rows, stride = shape(buffer)
            if free[rows, stride]:
                buffer.offset = free[rows, stride].pop()
            else:
                buffer.offset = size
                size += max(rows, 1) * stride
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == index:
                free[shape(buffer)].append(buffer.offset)
    return size
