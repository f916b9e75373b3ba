"""The reference back end. It is written to be read: it is slow, and its weights are float64."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from selfright.backends.interface import BackendOptions, Batch, Draw, Drawn, Footprint
from selfright.backends.torch.cache import entry_bytes
from selfright.backends.torch.operations import TorchOps
from selfright.backends.torch.sampler import sample
from selfright.backends.torch.step import Needs, Step
from selfright.backends.torch.survey import Survey
from selfright.backends.torch.trace import trace
from selfright.backends.torch.weights import Weights
from selfright.ops import Forward
from selfright.ops.matrices import Floats, LowRank, Matrix
from selfright.protocol.errors import ConfigError


def refuse_quantization(name: str, options: BackendOptions) -> None:
    if options.quantization is not None:
        raise ConfigError(
            f"The {name} back end cannot apply --quantization {options.quantization}. "
            "Leave out the flag, serve a quantised checkpoint, or use the native CPU back end."
        )


class Stopwatch:
    """Times each operation, and shows it on the progress page."""

    def __init__(self, options: BackendOptions) -> None:
        self._progress = options.progress
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def watch(self, name: str, call: Callable[[], Any]) -> Any:
        if self._progress is not None:
            self._progress.operation = name
        start = time.perf_counter()
        result = call()
        self.seconds[name] += time.perf_counter() - start
        if self._progress is not None:
            self._progress.advance()
        return result


class TorchProgram:
    def __init__(
        self, forward: Forward, needs: Needs, weights: Weights, options: BackendOptions
    ) -> None:
        self._forward = forward
        self._needs = needs
        self._weights = weights
        self._options = options
        self._pages = self._states = 0
        self._stopwatch = Stopwatch(options)
        self._result = torch.zeros(0, 0)
        self._drawn: list[int] = []
        self.survey = Survey(forward, needs, weights, options)

    def allocate_cache(self, pages: int, states: int) -> None:
        self._pages, self._states = pages, states
        for layer in self.survey.layers:
            layer.allocate(pages * self._options.page_size if layer.paged else states)

    def run(self, batch: Batch) -> None:
        options, drawn = self._options, self._drawn
        step = Step(batch, self._needs, options.page_size, self._pages, self._states, len(drawn))
        if drawn:
            tokens = [max(drawn[-1 - token], 0) if token < 0 else token for token in batch.tokens]
            step.batch = replace(batch, tokens=np.array(tokens, np.int32))
        ops = TorchOps(step, self._weights, self._needs, self.survey.layers, options)
        self._result = trace(self._forward, ops, self._stopwatch.watch).data

    def result(self) -> Floats:
        return cast(Floats, self._result.float().numpy())

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        drawn = self._stopwatch.watch("sample", lambda: [sample(self._result, d) for d in draws])
        return cast(list[Drawn], drawn)

    def start_sample(self, draws: Sequence[Draw]) -> Callable[[], list[Drawn]]:
        """As on a GPU: in the next batch, token -1 - i stands for the token of draws[i]."""
        drawn = self.sample(draws)
        self._drawn = [one.token for one in drawn]
        return lambda: drawn

    def timings(self) -> dict[str, float]:
        return dict(self._stopwatch.seconds)


class TorchBackend:
    isa = "torch"

    def __init__(self, options: BackendOptions) -> None:
        refuse_quantization("torch", options)
        torch.set_num_threads(options.threads)
        self._options = options
        self._weights = Weights(options.progress)
        self._programs: list[TorchProgram] = []

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> TorchProgram:
        needs = Needs(max_rows, max_outputs)
        self._programs.append(TorchProgram(forward, needs, self._weights, self._options))
        return self._programs[-1]

    def footprint(self) -> Footprint:
        surveys = [program.survey for program in self._programs]
        layers = [layer for survey in surveys for layer in survey.layers]
        return Footprint(
            self._weights.nbytes,
            8 * sum(survey.live_floats for survey in surveys),
            *entry_bytes(layers, self._options.page_size),
        )

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._weights.load(on_progress)

    def allocate_cache(self, pages: int, states: int) -> None:
        for program in self._programs:
            program.allocate_cache(pages, states)

    def set_adapter(self, slot: int, update_for: Callable[[Matrix], LowRank | None]) -> None:
        self._weights.adapters[slot] = self._weights.read_adapter(update_for)
