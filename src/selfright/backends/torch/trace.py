"""Calls a forward pass, and follows which of a step's rows each value holds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from selfright.ops import Forward, Ops

Watch = Callable[[str, Callable[[], Any]], Any]  # is given an operation's name, and makes the call

_NEED_EVERY_ROW = ("attention", "causal_conv", "gated_delta", "select_outputs", "send")


class Rows(NamedTuple):
    selected: bool = False  # the batch's outputs, not its tokens
    merged: int = 1  # this many of those make one row


TOKENS = Rows()
OUTPUTS = Rows(selected=True)


class Traced:
    """An `ops.Tensor`. Values that never leave an operation have no `rows`."""

    rows: Rows | None = None

    def __init__(self, data: torch.Tensor) -> None:
        self._data = data

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def width(self) -> int:
        return int(self.data.shape[1])


def results_of(result: Any) -> list[Traced]:
    return result if isinstance(result, list) else [result]


class _Tracer:
    def __init__(self, ops: object, watch: Watch) -> None:
        self._ops = ops
        self._watch = watch

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._watch(name, partial(self._call, name, args, kwargs))

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Traced)]
        kinds = {value.rows for value in operands if value.rows}
        if not operands or name.endswith(_NEED_EVERY_ROW):
            kinds.add(TOKENS)
        if len(kinds) > 1:
            raise ValueError(f"{name} cannot take these rows: some were selected or merged")
        result = getattr(self._ops, name)(*args, **kwargs)
        rows = OUTPUTS if name == "select_outputs" else kinds.pop()
        if name == "merge_rows":
            rows = Rows(rows.selected, rows.merged * result.width // operands[0].width)
        for value in results_of(result):
            value.rows = rows
        return result


def trace(forward: Forward, ops: object, watch: Watch) -> Traced:
    return cast(Traced, forward(cast(Ops, _Tracer(ops, watch))))
