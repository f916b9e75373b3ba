"""Runs a forward pass over no rows, which checks every shape and shows what the pass needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from selfright.backends.interface import BackendOptions
from selfright.backends.torch.cache import PagedRows, StateSlots
from selfright.backends.torch.operations import TorchOps
from selfright.backends.torch.step import Needs, Step
from selfright.backends.torch.trace import results_of, trace
from selfright.backends.torch.weights import Weights
from selfright.ops import Forward

_LIVE_VALUES = 8  # an estimate of how many of a layer's widest values are alive at once


class Survey:
    def __init__(
        self, forward: Forward, needs: Needs, weights: Weights, options: BackendOptions
    ) -> None:
        self._needs = needs
        self.layers: list[PagedRows | StateSlots] = []
        self.live_floats = 0  # at the most rows
        trace(forward, TorchOps(Step.empty(), weights, needs, self.layers, options), self._watch)

    def _watch(self, name: str, call: Callable[[], Any]) -> Any:
        try:
            result = call()
        except (RuntimeError, IndexError) as error:  # how PyTorch and NumPy report a wrong shape
            raise ValueError(f"{name}: {error}") from error
        values, needs = results_of(result), self._needs
        assert values[0].rows
        selected, merged = values[0].rows
        needs.row_kinds.add(values[0].rows)
        rows = (needs.max_outputs if selected else needs.max_rows) // merged
        floats = rows * sum(value.width for value in values)
        self.live_floats = max(self.live_floats, _LIVE_VALUES * floats)
        return result
