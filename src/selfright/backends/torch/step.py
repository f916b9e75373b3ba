"""A batch, checked against what its program needs and cut into sequences."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from selfright.backends.interface import Batch
from selfright.ops.recording import OUTPUTS, TOKENS, Needs, RowKind


@dataclass(frozen=True)
class Span:
    """One sequence's share of a step."""

    rows: slice
    places: torch.Tensor  # in the paged cache, of all its tokens up to its last row
    state_in: int
    state_out: list[int]  # for each of its rows

    @property
    def new_places(self) -> torch.Tensor:
        return self.places[self.rows.start - self.rows.stop :]


def indices(array: NDArray[Any]) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.int64)


def _check_shape(name: str, array: NDArray[Any] | None, *shape: int) -> NDArray[Any]:
    if array is None or array.shape != shape:
        found = "missing" if array is None else f"of shape {array.shape}"
        raise ValueError(f"{name} is {found}, but must have the shape {shape}")
    return array


def check_range(name: str, array: NDArray[Any], low: int, stop: int) -> None:
    outside = array[(array < low) | (array >= stop)]
    if outside.size:
        raise ValueError(f"{name} holds {outside[0]}, which is outside [{low}, {stop})")


class Step:
    """`drawn` tokens are still on their way from the sampler: token -1 - i stands for the i'th."""

    def __init__(
        self, batch: Batch, needs: Needs, page_size: int, pages: int, states: int, drawn: int = 0
    ) -> None:
        self.batch = batch
        self._page_size = page_size
        rows, starts = len(batch.tokens), batch.row_starts
        lengths = np.diff(starts)
        if rows > needs.max_rows:
            raise ValueError(f"the batch has {rows} rows, but at most {needs.max_rows} fit")
        if not len(starts) or starts[0] != 0 or starts[-1] != rows or (lengths < 1).any():
            raise ValueError(f"row_starts must rise from 0 to {rows}, but is {starts}")
        sequences = len(lengths)
        check_range("computed", _check_shape("computed", batch.computed, sequences), 0, 2**30)
        self.sequence_of = np.repeat(np.arange(sequences), lengths)
        self.positions = np.arange(rows) + (batch.computed - starts[:-1])[self.sequence_of]
        self._check_rows(needs, rows, drawn)
        self.outputs = batch.outputs if OUTPUTS in needs.row_kinds else batch.outputs[:0]

        adapters = np.full(sequences, -1) if batch.adapters is None else batch.adapters
        check_range("adapters", _check_shape("adapters", adapters, sequences), -1, 1 << 16)
        self._adapters = adapters[self.sequence_of]

        self.state_in, self.state_out = np.full(sequences, -1), np.full(rows, -1)
        if needs.state:
            self.state_in = _check_shape("state_in", batch.state_in, sequences)
            self.state_out = _check_shape("state_out", batch.state_out, rows)
            check_range("state_in", self.state_in, -1, states)
            check_range("state_out", self.state_out, -1, states)

        # Sequence s uses pages[page_starts[s] : page_starts[s + 1]].
        self.pages: NDArray[Any] = np.arange(0)
        self.page_starts = np.zeros(sequences + 1, int)
        if needs.paged:
            table, used = batch.pages, -(-(batch.computed + lengths) // page_size)
            if table.ndim != 2 or len(table) != sequences or (used > table.shape[1]).any():
                raise ValueError(f"pages is {table.shape}, but the sequences need {used} pages")
            self.pages = table[np.arange(table.shape[1]) < used[:, None]]
            self.page_starts[1:] = np.cumsum(used)
            check_range("pages", self.pages, 0, pages)

    @classmethod
    def empty(cls) -> Step:
        """No rows at all: a pass over it computes nothing."""
        none = np.zeros(0, np.int32)
        return cls(Batch(none, np.zeros(1, np.int32), none, none, none), Needs(0, 0), 1, 0, 0)

    def adapters(self, rows: RowKind | None) -> NDArray[Any]:
        """Each row's adapter slot, or -1. Empty for rows that take no adapter."""
        if rows == OUTPUTS:
            return self._adapters[self.outputs]
        return self._adapters if rows == TOKENS else self._adapters[:0]

    @cached_property
    def spans(self) -> list[Span]:
        spans, size = [], self._page_size
        for s, (start, stop) in enumerate(pairwise(self.batch.row_starts.tolist())):
            pages = self.pages[self.page_starts[s] : self.page_starts[s + 1]].astype(np.int64)
            places = np.add.outer(pages * size, np.arange(size)).ravel()
            places = indices(places[: self.positions[stop - 1] + 1])
            state_out = self.state_out[start:stop].tolist()
            spans.append(Span(slice(start, stop), places, int(self.state_in[s]), state_out))
        return spans

    def _check_rows(self, needs: Needs, rows: int, drawn: int) -> None:
        batch = self.batch
        if needs.tokens is not None:
            check_range("tokens", batch.tokens, -drawn, needs.tokens)
            if batch.embedded_rows is not None:
                check_range("embedded_rows", batch.embedded_rows, 0, rows)
                count = len(batch.embedded_rows)
                _check_shape("embeddings", batch.embeddings, count, needs.embedding_width)
        if needs.positions is not None:
            check_range("positions", self.positions, 0, needs.positions)
        if batch.rope_positions is not None:
            _check_shape("rope_positions", batch.rope_positions, 3, rows)
        for name, width in needs.input_widths.items():
            _check_shape(f"the input {name}", batch.inputs.get(name), rows, width)
        for selected, factor in needs.row_kinds:
            if (count := len(batch.outputs) if selected else rows) % factor:
                raise ValueError(f"the batch's {count} rows cannot be merged by {factor}")
        if OUTPUTS in needs.row_kinds:
            check_range("outputs", batch.outputs, 0, rows)
            if len(batch.outputs) > needs.max_outputs:
                raise ValueError(
                    f"the batch has {len(batch.outputs)} outputs, "
                    f"but at most {needs.max_outputs} fit"
                )
