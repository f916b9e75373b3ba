"""Runs a recording call by call, on PyTorch tensors. The CUDA back end shares it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from selfright.backends.interface import Batch
from selfright.backends.torch.cache import CacheLayers
from selfright.backends.torch.step import Step
from selfright.ops.recording import Call, Recording, RowKind, Tensor

_LIVE_VALUES = 8  # an estimate of how many of a layer's widest values are alive at once


class Value:
    """A tensor's numbers in one step. Values that never leave an operation have no `rows`."""

    rows: RowKind | None = None

    def __init__(self, data: torch.Tensor) -> None:
        self._data = data

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def width(self) -> int:
        return int(self.data.shape[1])


class Replay:
    """A recording, and the layers of cache that its calls declare."""

    def __init__(self, recording: Recording, cache: CacheLayers) -> None:
        self.recording = recording
        self._cache = cache
        self.arguments: dict[Call, dict[str, Any]] = {}  # without those that are None
        for call in recording.calls:
            given = {name: value for name, value in call.arguments.items() if value is not None}
            if call.cache:
                given["cache"] = cache.declare(call.cache)
            self.arguments[call] = given
        last_use = {t: call for call in recording.calls for t in (*call.results, *call.operands)}
        self._dead_after: dict[Call, list[Tensor]] = {call: [] for call in recording.calls}
        for tensor in last_use.keys() - recording.outputs.values():
            self._dead_after[last_use[tensor]].append(tensor)

    @property
    def live_floats(self) -> int:
        """The most that pass between operations at once."""
        needs = self.recording.needs

        def floats(tensor: Tensor) -> int:
            rows = needs.max_outputs if tensor.rows.selected else needs.max_rows
            return rows // tensor.rows.merged * tensor.width

        return _LIVE_VALUES * max(sum(map(floats, call.results)) for call in self.recording.calls)

    def step(self, batch: Batch, drawn: int) -> Step:
        return Step(batch, self.recording.needs, self._cache, drawn)

    def run(self, compute: Callable[[Call, dict[str, Any]], Any]) -> list[torch.Tensor]:
        """The outputs. `compute` gets each call, and its arguments with values for tensors."""
        values: dict[Tensor, Value] = {}
        for call, arguments in self.arguments.items():
            given = {k: values[v] if isinstance(v, Tensor) else v for k, v in arguments.items()}
            result = compute(call, given)
            results = result if isinstance(result, list) else [result]
            for tensor, value in zip(call.results, results, strict=True):
                value.rows = tensor.rows
                values[tensor] = value
            for tensor in self._dead_after[call]:
                del values[tensor]
        return [values[tensor].data for tensor in self.recording.outputs.values()]
