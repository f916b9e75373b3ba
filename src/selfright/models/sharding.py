"""Rewrites a whole model as one rank's share of it, so that no family knows about ranks.

Each half of a layer starts from the same input on every rank, works on its own heads or columns,
and ends in one sum across the ranks. Handles are lazy, so what is left out is never read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, cast

from selfright.models.blocks import Layer, run_layers
from selfright.models.blocks.shard import IndivisibleError, Shard
from selfright.models.interface import Model
from selfright.models.source import outputs_of
from selfright.models.transformer import Transformer
from selfright.ops import Ops, Rope, Tensor
from selfright.ops.matrices import Linear, Matrix
from selfright.protocol.errors import ConfigError

_MOST_RANKS = 128  # the sizes that a refusal looks through


def shard_model(model: Model, shard: Shard) -> Model:
    if not isinstance(model, Transformer):
        raise _cannot_split(model, "is not a Transformer")
    depth = len(model.layers)
    if shard.stages > depth:
        raise ConfigError(
            f"--pipeline-parallel-size {shard.stages} is more than the model's {depth} layers. "
            f"Any size from 1 to {depth} works."
        )
    try:
        return _ShardedModel(model, shard)
    except IndivisibleError as error:
        sizes = [size for size in range(1, _MOST_RANKS + 1) if _divides(model, shard, size)]
        raise ConfigError(
            f"--tensor-parallel-size {shard.tensor_size} does not divide {error}. The sizes that "
            f"do are {', '.join(map(str, sizes))}. A pipeline may have up to {depth} stages."
        ) from None


class _ShardedModel:
    def __init__(self, model: Transformer, shard: Shard) -> None:
        self._model = model
        self._shard = shard
        self.vocab_size = model.vocab_size
        self.vision = model.vision if shard.leads else None
        self.pooler = model.pooler
        stages = _bounds(len(model.layers), shard.stages)
        self._layers = model.layers[stages[shard.stage] : stages[shard.stage + 1]]
        if shard.tensor_size > 1:
            self._layers = [_share_of_layer(layer, shard) for layer in self._layers]
        vocabulary = _bounds(model.vocab_size, shard.tensor_size)
        self._vocabulary_widths = [stop - start for start, stop in pairwise(vocabulary)]
        self._first_token, last = vocabulary[shard.tensor_rank : shard.tensor_rank + 2]
        # One handle for each table, so that a tied embedding and head are still loaded once.
        self._own_rows = cache(lambda table: table.slice(self._first_token, last))

    def forward(self, ops: Ops) -> Tensor:
        model, shard = self._model, self._shard
        split = shard.tensor_size > 1
        if shard.stage > 0:
            x = ops.receive(model.hidden)
        else:
            x = model.embed(cast(Ops, _Replacing(ops, embed=self._look_up)) if split else ops)
        x = run_layers(ops, x, self._layers, select_outputs=shard.is_last_stage)
        if not shard.is_last_stage:
            return ops.send(x)
        x = model.finish(ops, x)
        if model.head is None:
            return x
        if not split:
            return ops.linear(x, Linear(model.head))
        logits = ops.linear(x, Linear(self._own_rows(model.head)))
        return ops.all_gather(logits, self._vocabulary_widths)

    def _look_up(self, ops: Ops, table: Matrix, scale: float = 1.0) -> Tensor:
        return ops.all_reduce(ops.embed(self._own_rows(table), scale, self._first_token))


class _SplitBlock:
    """This rank's part of a mixer or a feed-forward block, which ends with the whole result."""

    def __init__(self, block: Any, shard: Shard) -> None:
        if not hasattr(block, "share"):
            raise _cannot_split(block, "has no share method")
        self._part = block.share(shard)
        self._shard = shard
        self.rope: Rope | None = getattr(block, "rope", None)
        # An act-order matrix's groups are scattered over its inputs, so a range of those would
        # have to be decoded. Such a projection is cut by outputs, and gets all of its input.
        self._own_outputs = None
        last = _last_projection(block)
        if last is not None and last.matrix.input_order is not None:
            self._own_outputs = outputs_of(last, shard.part(last.matrix.outputs, "hidden columns"))

    def __call__(self, ops: Ops, x: Tensor, *arguments: Any, **_: Any) -> Tensor:
        *angles, residual = arguments
        if self._own_outputs is None:
            once = residual if self._shard.tensor_rank == 0 else None
            return ops.all_reduce(self._part(ops, x, *angles, once))
        y: Tensor = self._part(_Replacing(ops, linear=self._gathered), x, *angles, None)
        return y if residual is None else ops.add(y, residual)

    def _gathered(self, ops: Ops, x: Tensor, layer: Linear, *rest: Any, **named: Any) -> Tensor:
        if layer is not _last_projection(self._part):
            return ops.linear(x, layer, *rest, **named)
        assert self._own_outputs is not None
        ranks = self._shard.tensor_size
        y = ops.linear(ops.all_gather(x, [x.width] * ranks), self._own_outputs)
        return ops.all_gather(y, [y.width] * ranks)


class _Replacing:
    """A back end's operations, with some replaced by functions that take them first."""

    def __init__(self, ops: Ops, **replacements: Callable[..., Tensor]) -> None:
        self._ops = ops
        self._replacements = replacements

    def __getattr__(self, name: str) -> Any:
        if name in self._replacements:
            return partial(self._replacements[name], self._ops)
        return getattr(self._ops, name)


def _last_projection(block: object) -> Linear | None:
    return getattr(block, "output", None) or getattr(block, "down", None)


def _share_of_layer(layer: Layer, shard: Shard) -> Layer:
    return replace(layer, mixer=_SplitBlock(layer.mixer, shard), mlp=_SplitBlock(layer.mlp, shard))


def _divides(model: Transformer, shard: Shard, size: int) -> bool:
    first = replace(shard, tensor_rank=0, tensor_size=size)
    try:
        for layer in model.layers:
            _share_of_layer(layer, first)
    except IndivisibleError:
        return False
    return True


def _bounds(count: int, parts: int) -> list[int]:
    """Where nearly equal parts start, and the last ends."""
    return [count * index // parts for index in range(parts + 1)]


def _cannot_split(thing: object, reason: str) -> ConfigError:
    return ConfigError(
        f"This model cannot be split over ranks: {type(thing).__qualname__} {reason}. "
        "Use --data-parallel-size in place of tensor or pipeline parallelism."
    )
