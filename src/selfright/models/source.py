"""What a family is built from: a checkpoint's settings and tensors, and the engine's options."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from selfright.models.pooling.spec import PoolingSpec
from selfright.ops.matrices import Ints, Linear, Matrix, Vector
from selfright.protocol.config import EngineConfig
from selfright.weights.precision import Role, with_role

if TYPE_CHECKING:
    from selfright.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Scope:
    """The tensors under one name: `scope / "mlp" / "up_proj"`. Nothing is read."""

    checkpoint: Checkpoint
    name: str = ""

    def __truediv__(self, child: str | int) -> Scope:
        return Scope(self.checkpoint, f"{self.name}.{child}".strip("."))

    @property
    def parent(self) -> Scope:
        return Scope(self.checkpoint, self.name.rpartition(".")[0])

    def exists(self) -> bool:
        """Whether a tensor has exactly this name. Never true of dummy weights."""
        return self.checkpoint.has(self.name)

    def find(self, *children: str, holding: str) -> Scope:
        """The first child that holds the given tensor, or else the first: the published name."""
        scopes = [self / child for child in children]
        return next((scope for scope in scopes if (scope / holding).exists()), scopes[0])

    def vector(self, size: int) -> Vector:
        return self.checkpoint.vector(self.name, size)

    def matrix(self, outputs: int, inputs: int, role: Role = "projection") -> Matrix:
        return with_role(self.checkpoint.matrix(self.name, outputs, inputs), role)

    def linear(
        self, outputs: int, inputs: int, bias: bool = False, role: Role = "projection"
    ) -> Linear:
        layer = self.checkpoint.linear(self.name, outputs, inputs, bias)
        return Linear(with_role(layer.matrix, role), layer.bias)


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    config: EngineConfig
    max_model_len: int
    pooling: PoolingSpec | None = None
    # Patterns of tensors that the family leaves unused on purpose. Any other is an error.
    ignored: list[str] = field(default_factory=lambda: ["*.rotary_emb.inv_freq"])

    @property
    def root(self) -> Scope:
        return Scope(self.checkpoint)


def constant(name: str, value: float, size: int = 1) -> Vector:
    """A vector that no checkpoint stores."""
    return Vector(name, size, lambda: np.full(size, value, np.float32))


def outputs_of(layer: Linear, part: range, width: int = 1) -> Linear:
    """The outputs of the heads in `part`, each `width` wide."""
    start, stop = part.start * width, part.stop * width
    bias = None if layer.bias is None else values_of(layer.bias, part, width)
    return Linear(layer.matrix.slice(start, stop), bias)


def values_of(vector: Vector, part: range, width: int = 1) -> Vector:
    start, stop = part.start * width, part.stop * width
    return vector.map(lambda values: values[start:stop], stop - start)


def split_outputs(layer: Linear, *widths: int) -> list[Linear]:
    """The projections that a checkpoint stores one after another in one tensor."""
    return [outputs_of(layer, part) for part in consecutive(*widths)]


def consecutive(*widths: int) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


def split_heads(layer: Linear, *widths: int) -> list[Linear]:
    """The projections that a checkpoint interleaves: every head holds its part of each."""
    heads = np.arange(layer.matrix.outputs, dtype=np.int32).reshape(-1, sum(widths))
    parts = []
    for part in consecutive(*widths):
        outputs = heads[:, part].ravel()
        matrix = layer.matrix.take(outputs, f"heads, {part.start}:{part.stop}")
        parts.append(Linear(matrix, _take(layer.bias, outputs)))
    return parts


def _take(bias: Vector | None, outputs: Ints) -> Vector | None:
    return None if bias is None else bias.map(lambda values: values[outputs], len(outputs))
