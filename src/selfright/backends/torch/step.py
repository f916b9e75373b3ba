"""A batch, checked against what its program needs and cut into sequences."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from selfright.backends.interface import Batch


@dataclass
class Needs:
    """What a program asks of a batch. Recording fills it in."""

    max_rows: int
    max_outputs: int
    tokens: int | None = None  # the embedding table's length
    embedding_width: int = 0
    positions: int | None = None  # the position table's length
    input_widths: dict[int, int] = field(default_factory=dict)
    row_factors: set[tuple[bool, int]] = field(default_factory=set)  # (of outputs, factor)
    selects: bool = False
    paged: bool = False
    state: bool = False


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
    def __init__(self, batch: Batch, needs: Needs, page_size: int, pages: int, states: int) -> None:
        self.batch = batch
        rows, starts = len(batch.tokens), batch.row_starts.tolist()
        if rows > needs.max_rows:
            raise ValueError(f"the batch has {rows} rows, but at most {needs.max_rows} fit")
        if starts[:1] != [0] or starts[-1] != rows or (np.diff(starts) < 1).any():
            raise ValueError(f"row_starts must rise from 0 to {rows}, but is {starts}")
        sequences = len(starts) - 1
        check_range("computed", _check_shape("computed", batch.computed, sequences), 0, 2**31)
        offsets = np.repeat(batch.computed - batch.row_starts[:-1], np.diff(starts))
        self.positions = np.arange(rows) + offsets
        self._check_rows(needs, rows)

        state_in, state_out = np.full(sequences, -1), np.full(rows, -1)
        if needs.state:
            state_in = _check_shape("state_in", batch.state_in, sequences)
            state_out = _check_shape("state_out", batch.state_out, rows)
            check_range("state_in", state_in, -1, states)
            check_range("state_out", state_out, -1, states)

        self.spans = []
        for s in range(sequences):
            own = slice(starts[s], starts[s + 1])
            tokens = int(self.positions[own.stop - 1]) + 1
            places = self._places(s, tokens, page_size, pages) if needs.paged else np.arange(0)
            self.spans.append(Span(own, indices(places), int(state_in[s]), state_out[own].tolist()))

    @classmethod
    def empty(cls) -> Step:
        """No rows at all: a forward pass over it checks every width, and computes nothing."""
        none = np.zeros(0, np.int32)
        return cls(Batch(none, np.zeros(1, np.int32), none, none, none), Needs(0, 0), 1, 0, 0)

    def _check_rows(self, needs: Needs, rows: int) -> None:
        batch = self.batch
        if needs.tokens is not None:
            check_range("tokens", batch.tokens, 0, needs.tokens)
            if batch.embedded_rows is not None:
                check_range("embedded_rows", batch.embedded_rows, 0, rows)
                count = len(batch.embedded_rows)
                _check_shape("embeddings", batch.embeddings, count, needs.embedding_width)
        if needs.positions is not None:
            check_range("positions", self.positions, 0, needs.positions)
        if batch.rope_positions is not None:
            _check_shape("rope_positions", batch.rope_positions, 3, rows)
        for index, width in needs.input_widths.items():
            given = batch.inputs[index] if index < len(batch.inputs) else None
            _check_shape(f"inputs[{index}]", given, rows, width)
        for selected, factor in needs.row_factors:
            if (count := len(batch.outputs) if selected else rows) % factor:
                raise ValueError(f"the batch's {count} rows cannot be merged by {factor}")
        if needs.selects:
            check_range("outputs", batch.outputs, 0, rows)
            if len(batch.outputs) > needs.max_outputs:
                raise ValueError(
                    f"the batch has {len(batch.outputs)} outputs, "
                    f"but at most {needs.max_outputs} fit"
                )

    def _places(self, sequence: int, tokens: int, page_size: int, pages: int) -> NDArray[Any]:
        table, used = self.batch.pages, -(-tokens // page_size)
        if table.ndim != 2 or len(table) != len(self.batch.computed) or table.shape[1] < used:
            raise ValueError(
                f"pages has the shape {table.shape}, but sequence {sequence} needs {used} pages"
            )
        check_range("pages", table[sequence, :used], 0, pages)
        starts = table[sequence, :used].astype(np.int64) * page_size
        return np.add.outer(starts, np.arange(page_size)).ravel()[:tokens]
