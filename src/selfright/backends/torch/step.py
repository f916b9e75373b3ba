"""A batch, checked against what its program needs and cut into sequences."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from selfright.backends.interface import Batch
from selfright.backends.torch.cache import CacheLayers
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


class PageTable(NamedTuple):
    """Sequence s uses pages[starts[s] : starts[s + 1]], which are counted in the table's stride.

    Page 0 stands in for those that the window has passed, whose tokens no row sees.
    """

    pages: NDArray[Any]
    starts: NDArray[Any]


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

    def __init__(self, batch: Batch, needs: Needs, cache: CacheLayers, drawn: int = 0) -> None:
        self.batch = batch
        self._page_size, states = cache.page_size, cache.states
        self._pages = cache.pages
        self._spans: dict[int, list[Span]] = {}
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

        unpaged = PageTable(np.arange(0), np.zeros(sequences + 1, int))
        self.tables = (
            self._page_tables(needs, cache) if needs.paged else [unpaged] * len(needs.windows)
        )

    @classmethod
    def empty(cls, needs: Needs) -> Step:
        """No rows at all: a pass over it computes nothing."""
        none = np.zeros(0, np.int32)
        batch = Batch(none, np.zeros(1, np.int32), none, none, none)
        return cls(batch, Needs(0, 0, windows=needs.windows), CacheLayers(1, "float32"))

    def adapters(self, rows: RowKind | None) -> NDArray[Any]:
        """Each row's adapter slot, or -1. Empty for rows that take no adapter."""
        if rows == OUTPUTS:
            return self._adapters[self.outputs]
        return self._adapters if rows == TOKENS else self._adapters[:0]

    @property
    def spans(self) -> list[Span]:
        """For a model with one table, and for layers that are not paged."""
        return self.spans_in(0)

    def spans_in(self, table: int) -> list[Span]:
        if table in self._spans:
            return self._spans[table]
        spans, size, (pages, starts) = [], self._page_size, self.tables[table]
        for s, (start, stop) in enumerate(pairwise(self.batch.row_starts.tolist())):
            own = pages[starts[s] : starts[s + 1]].astype(np.int64)
            places = np.add.outer(own * size, np.arange(size)).ravel()
            places = indices(places[: self.positions[stop - 1] + 1])
            state_out = self.state_out[start:stop].tolist()
            spans.append(Span(slice(start, stop), places, int(self.state_in[s]), state_out))
        return self._spans.setdefault(table, spans)

    def encoder_places(self) -> list[tuple[slice, torch.Tensor]]:
        """Each sequence's rows, and the places in the cache of its encoder's output."""
        table, size, found = self.batch.encoder_pages, self._page_size, []
        lengths = _check_shape("encoder_lengths", self.batch.encoder_lengths, len(self.spans))
        if table is None or table.ndim != 2 or len(table) != len(lengths):
            raise ValueError("encoder_pages must have a row for each sequence")
        check_range("encoder_lengths", lengths, 1, table.shape[1] * size + 1)
        for span, pages, length in zip(self.spans, table, lengths.tolist(), strict=True):
            places = np.add.outer(pages.astype(np.int64) * size, np.arange(size)).ravel()[:length]
            check_range("encoder_pages", places // size, 0, self._pages)
            found.append((span.rows, indices(places)))
        return found

    def _page_tables(self, needs: Needs, cache: CacheLayers) -> list[PageTable]:
        batch, count, tables = self.batch, len(needs.windows), []
        used = -(-(batch.computed + np.diff(batch.row_starts)) // cache.page_size)
        shape = batch.pages.shape
        if len(shape) != 2 or shape[0] != count * len(used) or (used > shape[1]).any():
            raise ValueError(
                f"pages is {shape}, but the sequences need {used} pages in {count} table(s)"
            )
        columns, starts = np.arange(shape[1]), np.concatenate([[0], np.cumsum(used)])
        listed = columns < used[:, None]
        for table, rows in enumerate(np.split(batch.pages, count)):
            if window := needs.windows[table]:
                firsts = (batch.computed.astype(np.int64) + 1 - window) // cache.page_size
                rows = np.where(columns < firsts[:, None], 0, rows)
            check_range("pages", pages := rows[listed], 0, cache.pages)
            tables.append(PageTable(pages * cache.strides.get(table, 1), starts))
        return tables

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
