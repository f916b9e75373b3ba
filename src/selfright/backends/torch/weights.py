"""Turns weight handles into float64 tensors, each handle once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch

from selfright.ops.matrices import LowRank, Matrix, Vector
from selfright.ops.recording import Call
from selfright.protocol.progress import ProgressPage

_VALUES_PER_READ = 1 << 22


def _shape(handle: Matrix | Vector) -> tuple[int, ...]:
    return (handle.size,) if isinstance(handle, Vector) else (handle.outputs, handle.inputs)


class Weights:
    def __init__(self, progress: ProgressPage | None) -> None:
        self._progress = progress
        self._declared: dict[Matrix | Vector, None] = {}  # an ordered set, as is the next
        self._adaptable: dict[Matrix, None] = {}
        self._loaded: dict[Matrix | Vector, torch.Tensor] = {}
        self.adapters: dict[int, dict[Matrix, LowRank]] = {}  # by slot

    def declare(self, calls: Iterable[Call], adaptable: Iterable[Matrix]) -> None:
        self._declared |= dict.fromkeys(weight for call in calls for weight in call.weights())
        self._adaptable |= dict.fromkeys(adaptable)

    @property
    def nbytes(self) -> int:
        return sum(8 * math.prod(_shape(handle)) for handle in self._declared)

    def load(self, on_progress: Callable[[int, int], None] | None) -> None:
        done, total = 0, self.nbytes
        for handle in self._declared:
            done += self.get(handle).nbytes
            if on_progress is not None:
                on_progress(done, total)

    def get(self, handle: Matrix | Vector) -> torch.Tensor:
        if handle not in self._loaded:
            self._loaded[handle] = self._read(handle)
        return self._loaded[handle]

    def read_adapter(self, update_for: Callable[[Matrix], LowRank | None]) -> dict[Matrix, LowRank]:
        updates = {each: update for each in self._adaptable if (update := update_for(each))}
        for matrix, (down, up) in updates.items():
            if down.shape[1:] != (matrix.inputs,) or up.shape != (matrix.outputs, len(down)):
                raise ValueError(
                    f"an update of {up.shape} times {down.shape} does not fit {matrix.name}, "
                    f"which is {_shape(matrix)}"
                )
        return updates

    def _read(self, handle: Matrix | Vector) -> torch.Tensor:
        tensor = torch.empty(_shape(handle), dtype=torch.float64)
        if isinstance(handle, Vector):
            tensor.numpy()[:] = handle.read().reshape(handle.size)
            return tensor
        step = max(1, _VALUES_PER_READ // handle.inputs)
        for start in range(0, handle.outputs, step):
            stop = min(start + step, handle.outputs)
            tensor.numpy()[start:stop] = handle.decode(start, stop)
            if self._progress is not None:
                self._progress.advance()
        return tensor
