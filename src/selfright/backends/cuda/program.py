"""One forward pass on the device. `run` and `start_sample` only enqueue work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from selfright.backends.cuda import attention, graphs, sampler
from selfright.backends.cuda.device import Device
from selfright.backends.cuda.operations import CudaOps, Recorded
from selfright.backends.cuda.staging import Padding, Staged, Stager
from selfright.backends.interface import Batch, Draw, Drawn
from selfright.backends.torch.backend import Stopwatch
from selfright.backends.torch.step import Step
from selfright.backends.torch.trace import OUTPUTS, TOKENS, trace
from selfright.ops import Forward
from selfright.ops.matrices import Floats

_OPERATIONS_A_MARK = 32


class CudaProgram:
    def __init__(self, forward: Forward, recorded: Recorded, device: Device, live: int) -> None:
        """`live` is the most floats that pass between operations at once."""
        self._forward = forward
        self._recorded = recorded
        self._device = device
        self._stager = Stager(device, recorded.options.page_size)
        self._stopwatch = Stopwatch(recorded.options)
        self._pages = self._states = 0
        self._marks: list[Callable[[], None]] = []
        self._drawn = torch.zeros(0)  # the results of the draws that were last started

        # A pass over no rows launches nothing, and finds the weights.
        host, empty = Device("cpu"), Step.empty()
        ops = CudaOps(recorded, host, Stager(host, 1).stage(empty), empty.batch, adapted=False)
        result = trace(forward, ops, lambda name, call: call())
        self._result, self._selects = result.data, result.rows == OUTPUTS

        needs = recorded.needs
        floats = live + needs.max_rows * recorded.expert_floats
        self._live_bytes = 4 * floats + (attention.WORKSPACE_BYTES if needs.paged else 0)
        most = graphs.padding_for(needs.max_rows, needs.max_outputs)
        shape = most.sequences if self._selects else most.rows, result.width
        self.graphs = graphs.Graphs(device, shape, self._live_bytes)

    @property
    def activation_bytes(self) -> int:
        sampling = int(self._result.shape[1]) * sampler.WORKSPACE_BYTES_A_TOKEN
        return self._live_bytes + sampling + (self.graphs.nbytes if self._replayable else 0)

    @property
    def _replayable(self) -> bool:
        """A graph cannot hold a copy from the host, and stages could not agree on their padding."""
        needs = self._recorded.needs
        merges = any(rows.merged > 1 for rows in needs.row_kinds)
        return self._recorded.options.graphs and not (needs.input_widths or needs.staged or merges)

    def allocate_cache(self, pages: int, states: int) -> None:
        self._pages, self._states = pages, states
        self.graphs.clear()
        tokens = pages * self._recorded.options.page_size
        for layer in self._recorded.layers:
            layer.allocate(tokens if layer.paged else max(states, 1), self._device.name)

    def run(self, batch: Batch) -> None:
        recorded, page_size = self._recorded, self._recorded.options.page_size
        if not recorded.store.loaded:
            raise ValueError("the weights are not loaded")
        step = Step(batch, recorded.needs, page_size, self._pages, self._states, len(self._drawn))
        self._stopwatch.watch("forward", partial(self._enqueue, step))

    def _enqueue(self, step: Step) -> None:
        batch, padding, buffer = step.batch, self._padding(step), self._stager.buffer
        staged = self._stager.stage(step, padding)
        if self._stager.buffer is not buffer:
            self.graphs.clear()
        if self._recorded.needs.tokens is not None and (batch.tokens < 0).any():
            sampler.take_drawn(self._device, staged.tokens, self._drawn)

        adapted = bool(self._recorded.store.updates and (step.adapters(TOKENS) >= 0).any())
        self._marks = []
        if padding is None:
            self._result = self._pass(staged, batch, adapted, marked=True)
        else:
            forward = partial(self._pass, staged, batch, adapted)
            rows = len(step.outputs) if self._selects else len(batch.tokens)
            self._result = self.graphs.run((padding, adapted), forward)[:rows]

    def _padding(self, step: Step) -> Padding | None:
        """The size of the graph that is to run this step, if one is. All ranks find the same."""
        batch = step.batch
        if not self._replayable or batch.embedded_rows is not None:
            return None
        return graphs.padding_for(len(batch.tokens), max(len(batch.computed), len(step.outputs)))

    def _pass(
        self, staged: Staged, batch: Batch, adapted: bool, marked: bool = False
    ) -> torch.Tensor:
        progress, count = self._recorded.options.progress, itertools.count(1)

        def watch(name: str, call: Callable[[], Any]) -> Any:
            if progress is not None:
                progress.operation = name
            if marked and next(count) % _OPERATIONS_A_MARK == 0:
                self._marks.append(self._device.mark())
            self._device.advance()
            return call()

        ops = CudaOps(self._recorded, self._device, staged, batch, adapted)
        return trace(self._forward, ops, watch).data

    def _fetch(self, tensor: torch.Tensor) -> Callable[[], Any]:
        """A long step is awaited mark by mark, so that it shows progress and is no freeze."""
        arrived, marks = self._device.download(tensor), self._marks

        def wait() -> Any:
            for mark in marks:
                mark()
                self._device.advance()
            return arrived()

        return partial(self._stopwatch.watch, "forward", wait)

    def result(self) -> Floats:
        return cast(Floats, self._fetch(self._result)())

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        return self._start(draws)[1]()

    def start_sample(self, draws: Sequence[Draw]) -> Callable[[], list[Drawn]]:
        """In the next batch, token -1 - i stands for the token of draws[i], on the device."""
        self._drawn, finish = self._start(draws)
        return finish

    def _start(self, draws: Sequence[Draw]) -> tuple[torch.Tensor, Callable[[], list[Drawn]]]:
        enqueue = partial(sampler.enqueue, self._device, self._result, draws)
        results = self._stopwatch.watch("sample", enqueue)
        arrived = self._fetch(results)
        wanted = [(draw.logprobs, draw.vocab_limit) for draw in draws]
        return results, lambda: sampler.read(arrived(), wanted)

    def timings(self) -> dict[str, float]:
        """The host's time: enqueueing, and waiting for the device."""
        return dict(self._stopwatch.seconds)
