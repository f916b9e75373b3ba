"""Undoes what llama.cpp's converter does to tensors, without reading any of them yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from selfright.ops.matrices import Dense, Floats, Ints, Matrix, Rows


class ShapeError(Exception):
    """A tensor does not have the shape that the file's settings give it."""


def require(matrix: Matrix, fits: bool) -> None:
    if not fits:
        raise ShapeError(f"{matrix.name} cannot be {matrix.outputs} by {matrix.inputs}")


def changed(matrix: Matrix, change: Callable[[Floats], Floats]) -> Matrix:
    """For a small tensor. `change` keeps its shape."""

    def read(start: int, stop: int) -> Rows:
        return Rows(change(matrix.decode())[start:stop])

    return replace(matrix, format=Dense("float32"), read=read)


def log_of_decay(stored: Matrix) -> Matrix:
    """A_log, from minus its exponential."""

    def logarithm(values: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(-values)

    return changed(stored, logarithm)


def transposed_heads(stored: Matrix, heads: int) -> Matrix:
    """From [heads, a, b] to [heads, b, a]. Scales run along b, so codes become float16."""
    require(stored, heads > 0 and stored.outputs % heads == 0)
    height, width = stored.outputs // heads, stored.inputs
    is_dense = isinstance(stored.format, Dense)

    def read(start: int, stop: int) -> Rows:
        first = start // width
        span = (first * height, -(-stop // width) * height)
        values = stored.read(*span).values if is_dense else stored.decode(*span).astype(np.float16)
        turned = values.reshape(-1, height, width).transpose(0, 2, 1).reshape(-1, height)
        return Rows(np.ascontiguousarray(turned[start - first * width : stop - first * width]))

    format = stored.format if is_dense else Dense("float16")
    return Matrix(stored.name, heads * width, height, format, read)


def joined(parts: Sequence[Matrix], heads: int = 1) -> Matrix:
    """One tensor in which each head, or expert, has its outputs of each part in turn.

    The parts may differ in format, so the whole is float32. A family takes it apart again, and
    outputs that lie within one part keep that part's format.
    """
    for part in parts:
        require(part, heads > 0 and part.outputs % heads == 0 and part.inputs == parts[0].inputs)
    own = [np.arange(part.outputs, dtype=np.int32).reshape(heads, -1) for part in parts]
    rows = np.hstack(own).ravel()
    sources = np.hstack([np.full_like(each, index) for index, each in enumerate(own)]).ravel()

    def read(start: int, stop: int) -> Rows:
        values = np.empty((stop - start, parts[0].inputs), np.float32)
        for index, part in enumerate(parts):
            if (its := sources[start:stop] == index).any():
                values[its] = part.take(rows[start:stop][its], "").decode()
        return Rows(values)

    whole = Matrix(parts[0].name, len(rows), parts[0].inputs, Dense("float32"), read)
    return _Joined(**vars(whole), parts=parts, sources=sources, rows=rows)


@dataclass(frozen=True, eq=False)
class _Joined(Matrix):
    parts: Sequence[Matrix] = field(kw_only=True)
    sources: Ints = field(kw_only=True)  # each output's part
    rows: Ints = field(kw_only=True)  # and its place in that part

    def slice(self, start: int, stop: int) -> Matrix:
        return self._narrowed(super().slice(start, stop), np.arange(start, stop, dtype=np.int32))

    def take(self, outputs: Ints, label: str) -> Matrix:
        return self._narrowed(super().take(outputs, label), outputs)

    def _narrowed(self, cut: Matrix, outputs: Ints) -> Matrix:
        sources, rows = self.sources[outputs], self.rows[outputs]
        part = self.parts[int(sources[0])]
        if (sources != sources[0]).any() or part.inputs != self.inputs:
            assert isinstance(cut, _Joined)
            return replace(cut, sources=sources, rows=rows)
        return replace(part.take(rows, ""), name=cut.name, min_bits=cut.min_bits, part=cut.part)
