"""A step's index arrays on the device: one copy, into one buffer that CUDA graphs can rely on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from selfright.backends.cuda.device import Device
from selfright.backends.torch.step import Step
from selfright.ops.recording import OUTPUTS, TOKENS

_ALIGNMENT = 4  # int32s. Triton compiles a kernel anew for a pointer that is not 16-byte aligned.


class Staged(NamedTuple):
    """Rows that only pad the batch belong to no sequence, and write to no cache."""

    tokens: torch.Tensor
    positions: torch.Tensor
    rope_positions: torch.Tensor  # [3 * rows]
    sequence_of: torch.Tensor
    places: torch.Tensor  # of each row in the paged cache
    state_out: torch.Tensor
    token_adapters: torch.Tensor
    outputs: torch.Tensor
    output_adapters: torch.Tensor
    row_starts: torch.Tensor
    computed: torch.Tensor
    state_in: torch.Tensor
    page_starts: torch.Tensor
    pages: torch.Tensor  # last, so that its length moves nothing else


class Padding(NamedTuple):
    rows: int
    sequences: int  # and as many outputs


class Stager:
    def __init__(self, device: Device, page_size: int) -> None:
        self._device = device
        self._page_size = page_size
        self.buffer = torch.zeros(0, dtype=torch.int32)  # replaced when it is outgrown

    def stage(self, step: Step, padding: Padding | None = None) -> Staged:
        arrays = self._arrays(step, padding)
        starts = np.cumsum([0, *(len(array) + -len(array) % _ALIGNMENT for array in arrays)])
        packed = np.zeros(starts[-1], np.int32)
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + len(array)] = array
        if len(packed) > len(self.buffer):
            self.buffer = self._device.empty(max(4 * len(packed), 1 << 18), dtype=torch.int32)
        self._device.upload(packed, self.buffer[: len(packed)])
        return Staged(
            *(self.buffer[at : at + len(a)] for at, a in zip(starts, arrays, strict=False))
        )

    def _arrays(self, step: Step, padding: Padding | None) -> list[NDArray[Any]]:
        batch, positions, size = step.batch, step.positions, self._page_size
        rows, sequences = padding or (0, 0)

        def pad(array: NDArray[Any], value: int, length: int) -> NDArray[Any]:
            missing = length - len(array)
            return np.concatenate([array, np.full(missing, value)]) if missing > 0 else array

        places = np.full(len(positions), -1)
        if len(step.pages):
            pages = step.pages[step.page_starts[step.sequence_of] + positions // size]
            places = pages * size + positions % size
        axes = [positions] * 3 if batch.rope_positions is None else batch.rope_positions
        return [
            pad(batch.tokens, 0, rows),
            pad(positions, 0, rows),
            np.concatenate([pad(axis, 0, rows) for axis in axes]),
            pad(step.sequence_of, -1, rows),
            pad(places, -1, rows),
            pad(step.state_out, -1, rows),
            pad(step.adapters(TOKENS), -1, rows),
            pad(step.outputs, 0, sequences),
            pad(step.adapters(OUTPUTS), -1, sequences),
            pad(batch.row_starts, len(positions), sequences + 1),
            pad(batch.computed, 0, sequences),
            pad(step.state_in, -1, sequences),
            pad(step.page_starts, 0, sequences + 1),
            step.pages,
        ]
