"""CUDA graphs: a small step is padded to one of a few sizes, and replayed in one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from selfright.backends.cuda.device import Device

SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)


def padded_size(rows: int) -> int | None:
    return next((size for size in SIZES if size >= rows), None)


class Graphs:
    """A graph holds addresses, so `clear` must follow any change of buffer or weights."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.clear()

    def clear(self) -> None:
        self._captured: dict[Hashable, tuple[Any, torch.Tensor]] = {}
        self._pool: Any = None  # shared, since only one graph's results are wanted at a time

    def run(self, key: Hashable, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key in self._captured:
            graph, result = self._captured[key]
            graph.replay()
            return result
        # The first pass is real, and compiles its kernels. Capturing then runs nothing.
        result = forward()
        if self._device.is_gpu:
            with self._device.slow("capturing a CUDA graph"):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                    self._captured[key] = graph, forward()
                self._pool = graph.pool()
        return result
