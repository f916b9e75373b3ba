"""Puts an adapter's low-rank updates beside the native matrices that they change."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from selfright.backends.cpu import native
from selfright.ops.matrices import Floats, LowRank, Matrix

_RANK_STEP = 4  # the kernels read this many inputs at a time


def set_adapter(
    device: Any,
    matrices: Mapping[Matrix, Any],
    slot: int,
    update_for: Callable[[Matrix], LowRank | None],
) -> None:
    arena = native.module.Arena()

    def halves(matrix: Matrix) -> tuple[Any, Any]:
        update = update_for(matrix)
        if update is None:
            return None, None
        rank = len(update.down)
        if (update.down.shape, update.up.shape) != ((rank, matrix.inputs), (matrix.outputs, rank)):
            raise ValueError(
                f"{matrix.name} is [{matrix.outputs}, {matrix.inputs}], but its update is "
                f"{list(update.up.shape)} times {list(update.down.shape)}"
            )
        padding = -rank % _RANK_STEP
        down = np.pad(update.down, ((0, padding), (0, 0)))
        up = np.pad(update.up, ((0, 0), (0, padding)))
        return _pack(device, arena, matrix.name, down), _pack(device, arena, matrix.name, up)

    # Everything that can fail comes first, so a bad adapter leaves the slot as it was.
    packed = {matrix: halves(matrix) for matrix in matrices}
    for matrix, stored in matrices.items():
        stored.set_adapter(slot, *packed[matrix])


def _pack(device: Any, arena: Any, name: str, values: Floats) -> Any:
    """As bfloat16 where that loses nothing: a mixed batch reads every adapter at every step."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    wide = bool((bits & 0xFFFF).any())
    format = native.module.Format["float32" if wide else "bfloat16"]
    outputs, inputs = values.shape
    layout = native.module.Layout(format, inputs, inputs, False)
    packed = native.module.Matrix(name, outputs, inputs, layout, format)
    packed.append(device, arena, bits if wide else (bits >> 16).astype(np.uint16), None, None)
    return packed
