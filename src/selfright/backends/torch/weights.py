"""Turns weight handles into float64 tensors, each handle once."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from selfright.ops.matrices import LowRank, Matrix, Vector
from selfright.protocol.progress import ProgressPage

_VALUES_PER_READ = 1 << 22


def _shape(handle: Matrix | Vector) -> tuple[int, ...]:
    return (handle.size,) if isinstance(handle, Vector) else (handle.outputs, handle.inputs)


class Weights:
    def __init__(self, progress: ProgressPage | None) -> None:
        self._progress = progress
        self._declared: dict[Matrix | Vector, torch.Tensor] = {}
        # Weak, because a forward pass may make a fresh handle (a slice, say) at every step.
        self._loaded: WeakKeyDictionary[Matrix | Vector, torch.Tensor] = WeakKeyDictionary()
        self.adaptable: dict[Matrix, None] = {}  # an ordered set
        self.adapters: dict[int, dict[Matrix, LowRank]] = {}  # by slot

    def declare(self, handle: Matrix | Vector) -> torch.Tensor:
        """Notes the handle, and returns a stand-in of its shape that takes no memory."""
        stand_in = torch.zeros((), dtype=torch.float64).expand(_shape(handle))
        return self._declared.setdefault(handle, stand_in)

    @property
    def nbytes(self) -> int:
        return sum(stand_in.nbytes for stand_in in self._declared.values())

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
        updates = {matrix: update for matrix in self.adaptable if (update := update_for(matrix))}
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
