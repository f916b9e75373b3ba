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
from selfright.backends.torch.cache import entry_bytes
from selfright.backends.torch.step import Needs
from selfright.backends.torch.survey import Survey
from selfright.backends.torch.weights import Weights
from selfright.ops import Forward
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
        self._declared = Weights(None)  # the reference's: it checks shapes, and never loads
        self._store = Store(self._device)
        self._programs: dict[CudaProgram, Survey] = {}

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> CudaProgram:
        needs = Needs(max_rows, max_outputs)
        survey = Survey(forward, needs, self._declared, self._options)
        recorded = Recorded(self._options, needs, self._store, survey.layers)
        program = CudaProgram(forward, recorded, self._device, survey.live_floats)
        self._programs[program] = survey
        return program

    def footprint(self) -> Footprint:
        layers = [layer for survey in self._programs.values() for layer in survey.layers]
        return Footprint(
            self._store.nbytes,
            sum(program.activation_bytes for program in self._programs),
            *entry_bytes(layers, self._options.page_size),
        )

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._store.load(on_progress)

    def allocate_cache(self, pages: int, states: int) -> None:
        for program in self._programs:
            program.allocate_cache(pages, states)

    def set_adapter(self, slot: int, update_for: Callable[[Matrix], LowRank | None]) -> None:
        self._store.set_adapter(slot, self._declared.read_adapter(update_for))
        for program in self._programs:
            program.graphs.clear()
