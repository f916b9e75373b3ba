"""The reference back end. It is written to be read: it is slow, and its weights are float64."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from selfright.backends.interface import BackendOptions, Batch, Draw, Drawn, Footprint
from selfright.backends.torch.cache import PagedRows, StateSlots
from selfright.backends.torch.operations import TorchOps, Value
from selfright.backends.torch.sampler import sample
from selfright.backends.torch.step import Needs, Step
from selfright.backends.torch.survey import Survey
from selfright.backends.torch.weights import Weights
from selfright.errors import ConfigError
from selfright.matrices import Floats
from selfright.ops import Forward, Ops

_Watch = Callable[[str, partial[Any]], Any]


class _Watched:
    """Passes each call of an operation through `watch(name, call)`."""

    def __init__(self, ops: TorchOps, watch: _Watch) -> None:
        self._ops = ops
        self._watch = watch

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self._ops, name)
        return lambda *args, **kwargs: self._watch(name, partial(operation, *args, **kwargs))


class TorchProgram:
    def __init__(
        self, forward: Forward, needs: Needs, weights: Weights, options: BackendOptions
    ) -> None:
        self._forward = forward
        self._needs = needs
        self._weights = weights
        self._options = options
        self._pages = self._states = 0
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.layers: list[PagedRows | StateSlots] = []
        ops = TorchOps(Step.empty(), weights.declare, needs, self.layers, options.cache_dtype)
        survey = Survey(needs)
        self._result = self._call(ops, survey.watch)
        self.activation_bytes = survey.activation_bytes

    def allocate_cache(self, pages: int, states: int) -> None:
        self._pages, self._states = pages, states
        tokens = pages * self._options.page_size
        for layer in self.layers:
            layer.allocate(tokens if isinstance(layer, PagedRows) else states)

    def run(self, batch: Batch) -> None:
        options = self._options
        step = Step(batch, self._needs, options.page_size, self._pages, self._states)
        ops = TorchOps(step, self._weights.get, self._needs, self.layers, options.cache_dtype)
        self._result = self._call(ops, self._time)

    def result(self) -> Floats:
        return cast(Floats, self._result.float().numpy())

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        drawn: list[Drawn] = self._time("sample", lambda: [sample(self._result, d) for d in draws])
        return drawn

    def timings(self) -> dict[str, float]:
        return dict(self._seconds)

    def _call(self, ops: TorchOps, watch: _Watch) -> torch.Tensor:
        return cast(Value, self._forward(cast(Ops, _Watched(ops, watch)))).data

    def _time(self, name: str, call: Callable[[], Any]) -> Any:
        progress = self._options.progress
        if progress is not None:
            progress.operation = name
        start = time.perf_counter()
        result = call()
        self._seconds[name] += time.perf_counter() - start
        if progress is not None:
            progress.advance()
        return result


class TorchBackend:
    def __init__(self, options: BackendOptions) -> None:
        if options.quantization is not None:
            raise ConfigError(
                f"The torch back end cannot apply --quantization {options.quantization}. "
                "Leave out the flag, or use the native back end."
            )
        torch.set_num_threads(options.threads)
        self._options = options
        self._weights = Weights(options.progress)
        self._programs: list[TorchProgram] = []

    @property
    def isa(self) -> str:
        return "torch"

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> TorchProgram:
        needs = Needs(max_rows, max_outputs)
        self._programs.append(TorchProgram(forward, needs, self._weights, self._options))
        return self._programs[-1]

    def footprint(self) -> Footprint:
        layers = [layer for program in self._programs for layer in program.layers]
        token_bytes = sum(layer.token_bytes for layer in layers if isinstance(layer, PagedRows))
        return Footprint(
            weight_bytes=self._weights.nbytes,
            activation_bytes=sum(program.activation_bytes for program in self._programs),
            page_bytes=token_bytes * self._options.page_size,
            state_bytes=sum(layer.slot_bytes for layer in layers if isinstance(layer, StateSlots)),
        )

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._weights.load(on_progress)

    def allocate_cache(self, pages: int, states: int) -> None:
        for program in self._programs:
            program.allocate_cache(pages, states)
