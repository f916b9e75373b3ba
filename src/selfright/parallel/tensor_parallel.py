"""Tensor parallelism: each rank holds a part of every block, and a part of the vocabulary.

A block starts from the same input on every rank, works on its own heads or columns, and ends in
one sum across the ranks. Whatever else a forward pass does, every rank does whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from selfright.models.blocks import Angles, Layer
from selfright.models.blocks.shard import IndivisibleError, Shard, cannot_split, even_parts
from selfright.models.interface import Outputs
from selfright.models.source import outputs_of
from selfright.models.transformer import Transformer
from selfright.ops import Activation, Ops, Rope, Tensor, record
from selfright.ops.matrices import Linear, Matrix
from selfright.parallel.pipeline import replay
from selfright.protocol.errors import ConfigError

_MOST_RANKS = 128  # the sizes that a refusal looks through


def split_layers(layers: Sequence[Layer], shard: Shard) -> list[Layer]:
    try:
        return [_split(layer, shard) for layer in layers]
    except IndivisibleError as error:
        sizes = [size for size in range(1, _MOST_RANKS + 1) if _divides(layers, shard, size)]
        raise ConfigError(
            f"--tensor-parallel-size {shard.tensor_size} does not divide {error}. The sizes that "
            f"do are {', '.join(map(str, sizes))}. A pipeline may have up to {len(layers)} stages."
        ) from None


def with_split_vocabulary(model: Transformer, shard: Shard, ops: Ops) -> Outputs:
    return model.forward(_VocabularyOps(ops, shard, model.head))


class _VocabularyOps(Ops):
    """Looks tokens up in this rank's rows of a table, and computes only its rows of the head."""

    def __init__(self, ops: Ops, shard: Shard, head: Matrix | None) -> None:
        super().__init__(ops.recording)
        self._shard = shard
        self._head = head
        # One handle for each table, so that a tied embedding and head are still loaded once.
        self._own_rows = cache(lambda table, rows: table.slice(rows.start, rows.stop))

    def embed(self, table: Matrix, scale: float = 1.0, first: int | None = None) -> Tensor:
        own, start = self._share_of(table)
        return self.all_reduce(super().embed(own, scale, start))

    def look_up(self, table: Matrix, scale: float = 1.0, first: int = 0) -> Tensor:
        own, start = self._share_of(table)
        return self.all_reduce(super().look_up(own, scale, first + start))

    def _share_of(self, table: Matrix) -> tuple[Matrix, int]:
        rows = even_parts(table.outputs, self._shard.tensor_size)[self._shard.tensor_rank]
        return self._own_rows(table, rows), rows.start

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if layer.matrix is not self._head or layer.bias or residual:
            return super().linear(x, layer, activation, residual)
        parts = even_parts(layer.matrix.outputs, self._shard.tensor_size)
        own = Linear(self._own_rows(layer.matrix, parts[self._shard.tensor_rank]))
        return self.all_gather(super().linear(x, own, activation), [len(part) for part in parts])


class _SplitBlock:
    """This rank's part of a block, which ends with the whole block's result."""

    def __init__(self, block: Any, shard: Shard) -> None:
        if not hasattr(block, "share"):
            raise cannot_split(f"{type(block).__qualname__} has no share method")
        self._whole = block
        self._part = block.share(shard)
        self._shard = shard

    def _run(self, ops: Ops, inputs: tuple[Any, ...], residual: Tensor | None) -> Tensor:
        shard, last = self._shard, _last_projection(self._whole, inputs)
        if last is None or last.matrix.input_order is None:
            once = residual if shard.tensor_rank == 0 else None
            return ops.all_reduce(self._part(ops, *inputs, once))
        # An act-order matrix's groups are scattered over its inputs, so a range of those would
        # have to be decoded. Such a projection is cut by outputs, and gets all of its input.
        *calls, own = record(lambda trial: self._part(trial, *inputs, None)).calls
        x = replay(ops, calls, {})[own.arguments["x"]]
        parts = even_parts(last.matrix.outputs, shard.tensor_size)
        x = ops.all_gather(x, [x.width] * shard.tensor_size)
        y = ops.linear(x, outputs_of(last, parts[shard.tensor_rank]))
        y = ops.all_gather(y, [len(part) for part in parts])
        return y if residual is None else ops.add(y, residual)


class _SplitMixer(_SplitBlock):
    @property
    def rope(self) -> Rope | None:
        rope: Rope | None = self._part.rope
        return rope

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        return self._run(ops, (x, angles), residual)


class _SplitFeedForward(_SplitBlock):
    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._run(ops, (x,), residual)


def _last_projection(block: Any, inputs: tuple[Any, ...]) -> Linear | None:
    """The projection that is the block's whole result, if it has one."""
    calls = record(lambda trial: block(trial, *inputs, None)).calls
    if not calls or calls[-1].name != "linear" or len(calls[-1].operands) > 1:
        return None
    layer: Linear = calls[-1].arguments["layer"]
    return layer


def _split(layer: Layer, shard: Shard) -> Layer:
    blocks: dict[str, Any] = {"mixer": _SplitMixer(layer.mixer, shard)}
    blocks |= {name: _SplitFeedForward(getattr(layer, name), shard) for name in layer.feed_forwards}
    return replace(layer, **blocks)


def _divides(layers: Sequence[Layer], shard: Shard, size: int) -> bool:
    first = replace(shard, tensor_rank=0, tensor_size=size)
    try:
        for layer in layers:
            _split(layer, first)
    except IndivisibleError:
        return False
    return True
