"""A step's index arrays on the device: one copy, into one buffer that CUDA graphs can rely on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from selfright.backends.cuda.device import Device
from selfright.backends.torch.step import Step
from selfright.backends.torch.trace import OUTPUTS, TOKENS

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


class Stager:
    def __init__(self, device: Device, page_size: int) -> None:
        self._device = device
        self._page_size = page_size
        self.buffer = torch.zeros(0, dtype=torch.int32)  # replaced when it is outgrown

    def stage(self, step: Step, padded: int | None = None) -> Staged:
        """With `padded`, there are that many rows, sequences and outputs."""
        arrays = self._arrays(step, padded)
        starts = np.cumsum([0, *(len(array) + -len(array) % _ALIGNMENT for array in arrays)])
        packed = np.zeros(starts[-1], np.int32)
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + len(array)] = array
        if len(packed) > len(self.buffer):
            self.buffer = self._device.empty(max(4 * len(packed), 1 << 18), dtype=torch.int32)
        self.buffer[: len(packed)].copy_(self._device.upload(packed))
        return Staged(
            *(self.buffer[at : at + len(a)] for at, a in zip(starts, arrays, strict=False))
        )

    def _arrays(self, step: Step, padded: int | None) -> list[NDArray[Any]]:
        batch, positions, size = step.batch, step.positions, self._page_size

        def pad(array: NDArray[Any], value: int, beyond: int = 0) -> NDArray[Any]:
            if padded is None:
                return array
            return np.concatenate([array, np.full(padded + beyond - len(array), value)])

        places = np.full(len(positions), -1)
        if len(step.pages):
            pages = step.pages[step.page_starts[step.sequence_of] + positions // size]
            places = pages * size + positions % size
        axes = [positions] * 3 if batch.rope_positions is None else batch.rope_positions
        return [
            pad(batch.tokens, 0),
            pad(positions, 0),
            np.concatenate([pad(axis, 0) for axis in axes]),
            pad(step.sequence_of, -1),
            pad(places, -1),
            pad(step.state_out, -1),
            pad(step.adapters(TOKENS), -1),
            pad(step.outputs, 0),
            pad(step.adapters(OUTPUTS), -1),
            pad(batch.row_starts, len(positions), 1),
            pad(batch.computed, 0),
            pad(step.state_in, -1),
            pad(step.page_starts, 0, 1),
            step.pages,
        ]
