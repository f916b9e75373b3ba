"""From a sequence's hidden states to its embedding or scores.

Each sequence is pooled alone, its rows are added in order, and no BLAS is called. So a result has
the same bits whatever shared its steps, and however they were cut.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from selfright.errors import RequestError
from selfright.matrices import Floats, Ints, Linear, Matrix
from selfright.models.pooling_spec import PoolingSpec
from selfright.models.sentence_transformers import DenseActivation

_Doubles = NDArray[np.float64]


def _sigmoid(x: _Doubles) -> _Doubles:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: _Doubles) -> _Doubles:
    return np.asarray(np.exp(x - np.logaddexp.reduce(x)))


def _normalize(x: _Doubles) -> _Doubles:
    return x / max(float(np.sqrt((x * x).sum())), 1e-12)


_FUNCTIONS: dict[str, Callable[[_Doubles], _Doubles]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "sigmoid": _sigmoid,
    "softmax": _softmax,
    "normalize": _normalize,
}


@dataclass(frozen=True)
class Projection:
    """A small layer after pooling. It sees one row a sequence, so it needs no kernel."""

    layer: Linear
    activation: DenseActivation = "Identity"

    @cached_property
    def _weights(self) -> tuple[Floats, Floats | float]:
        return self.layer.matrix.decode(), self.layer.bias.read() if self.layer.bias else 0.0

    def __call__(self, x: _Doubles) -> _Doubles:
        matrix, bias = self._weights
        products = (matrix * x.astype(np.float32)).sum(axis=1, dtype=np.float64)
        return _FUNCTIONS[self.activation](products + bias)


class Pooler:
    def __init__(
        self, spec: PoolingSpec, head: Sequence[Projection], token_types: Matrix | None
    ) -> None:
        self.spec = spec
        self._head = head
        self._token_types = token_types

    def inputs(self, token_types: Ints) -> list[Floats]:
        """A step's `Batch.inputs`, from each row's type: 1 in the second text of a pair."""
        if self._token_types is None:
            return []
        # RoBERTa has one type, whatever its tokenizer marks.
        return [self._type_table.take(token_types, axis=0, mode="clip")]

    @cached_property
    def _type_table(self) -> Floats:
        assert self._token_types is not None
        return self._token_types.decode()

    def begin(
        self, task: str, length: int, dimensions: int | None = None, activation: bool | None = None
    ) -> Pooling:
        spec = self.spec
        if task not in spec.tasks:
            raise RequestError(f"This model does {' and '.join(spec.tasks)}, not {task}.", "task")
        if dimensions is not None and dimensions not in spec.dimensions:
            raise RequestError(f"This model cannot give {dimensions} dimensions.", "dimensions")
        size = dimensions or spec.default_dimensions or spec.width
        use_ending = spec.use_ending if activation is None else activation

        def finish(x: _Doubles) -> _Doubles:
            for projection in self._head:
                x = projection(x)
            return _FUNCTIONS[spec.ending](x[:size]) if use_ending else x[:size]

        return Pooling("each" if task == "token_embed" else spec.method, length, finish)


class Pooling:
    """One sequence's pooling, fed with the hidden states at `positions`, in order."""

    def __init__(self, method: str, length: int, finish: Callable[[_Doubles], _Doubles]) -> None:
        ends = {"cls": range(1), "lasttoken": range(length - 1, length)}
        self.positions = ends.get(method, range(length))
        self._method = method
        self._finish = finish
        self._seen = 0
        self._kept: list[_Doubles] = []  # every chunk, or one row that sums up all so far

    def add(self, rows: Floats) -> None:
        if not len(rows):
            return
        values = rows.astype(np.float64)
        if self._method == "weightedmean":
            values *= np.arange(self._seen + 1, self._seen + len(rows) + 1)[:, None]
        self._seen += len(rows)
        self._kept.append(values)
        if self._method != "each":
            # Along the first axis, NumPy takes rows one after another.
            combine = np.maximum if self._method == "max" else np.add
            self._kept = [combine.reduce(np.concatenate(self._kept), axis=0, keepdims=True)]

    def result(self) -> Floats:
        count = len(self.positions)
        if self._seen != count:
            raise ValueError(f"pooling needs {count} rows, and was given {self._seen}")
        if self._method == "each":
            return np.array([self._finish(row) for rows in self._kept for row in rows], np.float32)
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (count + 1) / 2,
        }
        return self._finish(self._kept[0][0] / divisors.get(self._method, 1)).astype(np.float32)
