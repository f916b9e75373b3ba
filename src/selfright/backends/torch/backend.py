"""The reference back end. It is written to be read: it is slow, and its weights are float64."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from selfright.backends.interface import BackendOptions, Batch, Draw, Drawn, Footprint
from selfright.backends.torch.cache import CacheLayers
from selfright.backends.torch.operations import Reference
from selfright.backends.torch.replay import Replay
from selfright.backends.torch.sampler import sample
from selfright.backends.torch.weights import Weights
from selfright.ops import Forward, record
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
    def __init__(self, replay: Replay, weights: Weights, options: BackendOptions) -> None:
        self._replay = replay
        self._weights = weights
        self._options = options
        self._stopwatch = Stopwatch(options)
        self._outputs = [torch.zeros(0, 0)] * len(replay.recording.outputs)
        self._drawn: list[int] = []

    def run(self, batch: Batch) -> None:
        drawn, watch = self._drawn, self._stopwatch.watch
        step = self._replay.step(batch, len(drawn))
        if drawn:
            tokens = [max(drawn[-1 - token], 0) if token < 0 else token for token in batch.tokens]
            step.batch = replace(batch, tokens=np.array(tokens, np.int32))
        ops = Reference(step, self._weights, self._options.group)
        self._outputs = self._replay.run(
            lambda call, arguments: watch(call.name, partial(getattr(ops, call.name), **arguments))
        )

    def result(self, name: str | None = None) -> Floats:
        output = self._outputs[self._replay.recording.output_index(name)]
        return cast(Floats, output.float().numpy())

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        logits = self._outputs[0]
        drawn = self._stopwatch.watch("sample", lambda: [sample(logits, draw) for draw in draws])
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
        self._cache = CacheLayers(options.page_size, options.cache_dtype)
        self._replays: list[Replay] = []

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> TorchProgram:
        recording = record(forward, max_rows, max_outputs)
        self._weights.declare(recording.calls, recording.adaptable)
        self._replays.append(Replay(recording, self._cache))
        return TorchProgram(self._replays[-1], self._weights, self._options)

    def footprint(self) -> Footprint:
        floats = sum(replay.live_floats for replay in self._replays)
        return Footprint(
            self._weights.nbytes, 8 * floats, self._cache.page_bytes, self._cache.state_bytes
        )

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._weights.load(on_progress)

    def allocate_cache(self, pages: int, states: int) -> None:
        self._cache.allocate(pages, states)

    def set_adapter(self, slot: int, update_for: Callable[[Matrix], LowRank | None]) -> None:
        self._weights.adapters[slot] = self._weights.read_adapter(update_for)
