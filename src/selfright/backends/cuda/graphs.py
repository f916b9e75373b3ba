"""CUDA graphs: a step is padded to one of a few sizes, and replayed in one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from selfright.backends.cuda.device import Device
from selfright.backends.cuda.staging import Padding

_SEQUENCES = (16, 64, 256)


def padded_rows(rows: int) -> int:
    """A power of two up to 128, then steps of 128, which grow to an eighth of the rows."""
    power = 1 << max(rows - 1, 0).bit_length()
    step = min(power, max(128, power // 16))
    return max(rows + -rows % step, 1)


def padding_for(rows: int, sequences: int) -> Padding:
    rows = padded_rows(max(rows, sequences))
    enough = next((size for size in _SEQUENCES if size >= sequences), padded_rows(sequences))
    return Padding(rows, min(rows, enough))


class Graphs:
    """A graph holds addresses, so `clear` must follow any change of buffer or weights.

    Only one graph runs at a time, so all share one pool of memory, and leave their results in one
    buffer of `result_shape`. `live_bytes` is the most that a pass holds at once.
    """

    def __init__(self, device: Device, result_shape: tuple[int, int], live_bytes: int) -> None:
        self._device = device
        self._result_shape = result_shape
        self._live_bytes = live_bytes
        self._results: torch.Tensor | None = None
        self.clear()

    @property
    def nbytes(self) -> int:
        rows, width = self._result_shape
        return self._live_bytes + 4 * rows * width

    def clear(self) -> None:
        self._captured: dict[Hashable, tuple[Any, torch.Tensor]] = {}
        self._pool: Any = None

    def run(self, key: Hashable, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key in self._captured:
            graph, result = self._captured[key]
            graph.replay()
            return result
        # The first pass is real, and compiles its kernels. Capturing then runs nothing.
        result = forward()
        if self._device.is_gpu:
            with self._device.slow("capturing a CUDA graph"):
                self._captured[key] = self._capture(forward)
        return result

    def _capture(self, forward: Callable[[], torch.Tensor]) -> tuple[Any, torch.Tensor]:
        if self._results is None:
            self._results = self._device.empty(*self._result_shape)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            if self._pool is None:
                # One block, for every graph to cut up. Blocks made for a small step could never
                # serve a larger one, and the pool would grow to the sum of all sizes.
                self._device.empty(self._live_bytes, dtype=torch.uint8)
            result = forward()
            kept = self._results[: len(result)].copy_(result)
        self._pool = graph.pool()
        return graph, kept
