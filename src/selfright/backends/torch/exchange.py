"""The operations that cross to other ranks. The reference and the CUDA back end share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from selfright.backends.interface import Group
from selfright.backends.torch.replay import Value


class Exchanges:
    def __init__(
        self, wrap: Callable[[torch.Tensor], Value], group: Group | None, rows: int, device: str
    ) -> None:
        self._wrap = wrap
        self._group = group
        self._rows = rows
        self._device = device

    def _exchange(self, name: str, *arguments: Any) -> None:
        if self._rows == 0:  # the CUDA back end's first pass, which only finds the weights
            return
        if self._group is None:
            raise ValueError(f"{name} needs the other ranks, but this back end has no group")
        getattr(self._group, name)(*arguments)

    def _new(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self._device)

    def all_reduce(self, x: Value) -> Value:
        out = self._new(*x.data.shape)
        self._exchange("all_reduce", x.data.float(), out)
        return self._wrap(out)

    def all_gather(self, x: Value, widths: Sequence[int]) -> Value:
        out = self._new(len(x.data), sum(widths))
        self._exchange("all_gather", x.data.float(), out, widths)
        return self._wrap(out)

    def send(self, x: Value) -> Value:
        self._exchange("send", x.data.float())
        return x

    def receive(self, width: int) -> Value:
        out = self._new(self._rows, width)
        self._exchange("receive", out)
        return self._wrap(out)
