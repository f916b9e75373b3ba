from __future__ import annotations

from collections.abc import Callable

import torch

from selfright.backends.cuda.device import Device
from selfright.backends.cuda.kernels.common import INTERPRETED
from selfright.backends.cuda.operations import Recorded
from selfright.backends.cuda.program import CudaProgram
from selfright.backends.cuda.store import Store
from selfright.backends.device import require_cuda
from selfright.backends.interface import BackendOptions, Footprint
from selfright.backends.torch.backend import refuse_quantization
from selfright.backends.torch.cache import CacheLayers
from selfright.backends.torch.replay import Replay
from selfright.backends.torch.weights import Weights
from selfright.ops import Forward, record
from selfright.ops.matrices import LowRank, Matrix


class CudaBackend:
    """It needs a GPU, unless a test asks for Triton's interpreter with TRITON_INTERPRET=1."""

    def __init__(self, options: BackendOptions, device: Device | None = None) -> None:
        refuse_quantization("CUDA", options)
        if device is None and not INTERPRETED:
            require_cuda()
        self._device = device or Device("cpu" if INTERPRETED else "cuda", options.progress)
        self.isa = "Triton interpreter"
        if self._device.is_gpu:
            self.isa = f"CUDA sm_{self._device.capability}"
        torch.set_num_threads(options.threads)
        self._options = options
        self._host_weights = Weights(options.progress)  # of the calls that have no kernel
        self._store = Store(self._device)
        self._cache = CacheLayers(options.page_size, options.cache_dtype)
        self._programs: list[CudaProgram] = []

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> CudaProgram:
        replay = Replay(record(forward, max_rows, max_outputs), self._cache)
        recorded = Recorded(self._options, self._store)
        program = CudaProgram(replay, recorded, self._host_weights, self._device)
        self._programs.append(program)
        return program

    def footprint(self) -> Footprint:
        activation_bytes = sum(program.activation_bytes for program in self._programs)
        return Footprint(
            self._store.nbytes, activation_bytes, self._cache.page_bytes, self._cache.state_bytes
        )

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._host_weights.load(None)
        self._store.load(on_progress)

    def allocate_cache(self, pages: int, states: int) -> None:
        for program in self._programs:
            program.graphs.clear()
        self._cache.allocate(pages, states, self._device.name)

    def set_adapter(self, slot: int, update_for: Callable[[Matrix], LowRank | None]) -> None:
        adapter = self._host_weights.read_adapter(update_for)
        self._store.set_adapter(slot, adapter)
        self._host_weights.adapters[slot] = adapter
        for program in self._programs:
            program.graphs.clear()
