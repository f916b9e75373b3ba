"""Values that are computed only once the operation that takes them is known.

That operation can then have them stored in the type that it multiplies, which saves a pass, or do
their work inside its own kernel. Rounding is the same wherever it happens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from selfright.backends.torch.replay import Value


class Deferred(Value):
    """`compute` launches the work, for a result of the given dtype. `origin` describes it."""

    def __init__(
        self, width: int, compute: Callable[[Any], torch.Tensor], origin: object = None
    ) -> None:
        self._width = width
        self._compute = compute
        self._computed: dict[Any, torch.Tensor] = {}
        self.origin = origin

    @property
    def width(self) -> int:
        return self._width

    @property
    def data(self) -> torch.Tensor:
        return self.stored_as(torch.float32)

    def stored_as(self, dtype: Any) -> torch.Tensor:
        if dtype not in self._computed:
            whole = self._computed.get(torch.float32)
            made = self._compute(dtype) if whole is None else converted(whole, dtype)
            self._computed[dtype] = made
        return self._computed[dtype]


def converted(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    """Unlike `x.to`, it gives one row the stride that many would have, and so the same kernels."""
    return x if x.dtype == dtype else x.new_empty(x.shape, dtype=dtype).copy_(x)


def stored_as(x: Value, dtype: Any) -> torch.Tensor:
    return x.stored_as(dtype) if isinstance(x, Deferred) else converted(x.data, dtype)


def origin_of(x: Value) -> object:
    return x.origin if isinstance(x, Deferred) else None
