from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from selfright.backends.cpu import native
from selfright.backends.cpu.activations import Tensor
from selfright.backends.cpu.adapters import set_adapter
from selfright.backends.cpu.recorder import Recorder
from selfright.backends.cpu.weights import WeightStore
from selfright.backends.interface import BackendOptions, Batch, Draw, Drawn, Footprint
from selfright.ops import Forward, Ops
from selfright.ops.matrices import Floats, LowRank, Matrix


class CpuProgram:
    def __init__(self, program: Any) -> None:
        self._program = program

    def run(self, batch: Batch) -> None:
        self._program.run(batch)

    def result(self) -> Floats:
        return cast(Floats, self._program.result())

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        return cast(list[Drawn], self._program.sample(draws, Drawn))

    def timings(self) -> dict[str, float]:
        return cast(dict[str, float], self._program.seconds())


class CpuBackend:
    def __init__(self, options: BackendOptions) -> None:
        self.isa = native.choose_isa(options.isa)
        page = options.progress.memory if options.progress else bytearray(256)
        self._device = native.module.Device(
            self.isa,
            options.threads,
            options.exact,
            native.module.CacheType[options.cache_dtype],
            options.page_size,
            np.frombuffer(page, np.uint8),
        )
        self._weights = WeightStore(self._device, self.isa, options)
        self._group = options.group
        self._adaptable: dict[Matrix, Any] = {}
        self._activation_bytes = 0

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> CpuProgram:
        recorder = Recorder(self._weights, self._group)
        # A forward pass hands back only the tensors that this recorder gave it.
        result = cast(Tensor, forward(cast(Ops, recorder)))
        program, size = recorder.build(self._device, result, max_rows, max_outputs)
        self._activation_bytes += size
        self._adaptable |= {matrix: self._weights.matrix(matrix) for matrix in recorder.adaptable}
        return CpuProgram(program)

    def footprint(self) -> Footprint:
        return Footprint(
            self._weights.expected_bytes(),
            self._activation_bytes,
            self._device.page_bytes,
            self._device.state_bytes,
        )

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._weights.load(on_progress)

    def allocate_cache(self, pages: int, states: int) -> None:
        self._device.allocate_cache(pages, states)

    def set_adapter(self, slot: int, update_for: Callable[[Matrix], LowRank | None]) -> None:
        set_adapter(self._device, self._adaptable, slot, update_for)
