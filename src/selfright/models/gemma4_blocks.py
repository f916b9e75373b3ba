"""The blocks and layers that only Gemma 4 has."""

from __future__ import annotations

from dataclasses import dataclass, replace

from selfright.models.blocks import (
    Angles,
    FeedForward,
    Handover,
    Norm,
    RMSNorm,
    SandwichLayer,
    SelfAttention,
)
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.blocks.shard import Shard, cannot_split
from selfright.ops import Activation, Ops, Tensor
from selfright.ops.matrices import Linear, Matrix, Vector


@dataclass(frozen=True, kw_only=True)
class SharingAttention(SelfAttention):
    """With no projection for values it takes them from the keys', before their norm and rope.

    With none for keys either, it reads those of the last layer of its kind that has one.
    """

    norms: tuple[Norm, ...]  # of queries, and then of any keys and values
    latest: Handover | None  # None if no layer of the model reads another's

    def project(self, ops: Ops, x: Tensor, angles: Angles) -> list[Tensor]:
        q, *own = ops.linears(x, self.qkv)
        q = self.norms[0](ops, q)
        q = self.turn(ops, ops.spread_outputs(q) if q.rows.selected else q, angles)
        if not own:
            assert self.latest
            return [q, *self.latest.get()]
        k = self.turn(ops, self.norms[1](ops, own[0]), angles)
        v = self.norms[2](ops, own[-1])
        if self.latest:
            self.latest.put(k, v)
        return [q, k, v]

    def share(self, shard: Shard) -> SharingAttention:
        if self.latest and self.output.matrix.input_order:
            raise cannot_split("its layers share keys, and its weights are in GPTQ's act-order")
        return replace(super().share(shard), latest=self.latest and self.latest.share(shard))


@dataclass(frozen=True, kw_only=True)
class NormedExperts(MixtureOfExperts):
    """The router and the experts each normalise the input in their own way."""

    router_norm: Norm
    norm: Norm
    factors: Vector  # one for each expert

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        scores, x = ops.linear(self.router_norm(ops, x), self.scores), self.norm(ops, x)
        y = ops.experts(x, scores, self.router, self.experts, self.activation, factors=self.factors)
        return y if residual is None else ops.add(y, residual)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A narrow vector for each layer: part looked up, and part made from the token's embedding."""

    table: Matrix  # [tokens, layers * width]
    projection: Linear
    norm: RMSNorm  # of each layer's part of the projection
    vectors: Handover

    def __call__(self, ops: Ops, x: Tensor) -> None:
        width = self.norm.weight.size
        # The projection is divided by sqrt(x.width), which its norm undoes but for the epsilon,
        # and the sum by sqrt(2).
        norm = replace(self.norm.times(0.5**0.5), eps=self.norm.eps * x.width)
        both = ops.add(
            norm(ops, ops.linear(x, self.projection)), ops.look_up(self.table, (width / 2) ** 0.5)
        )
        self.vectors.put(*ops.split(both, [width] * (both.width // width)))


@dataclass(frozen=True)
class PerLayerInput:
    """Adds a layer's own embedding to the stream, as far as the stream's gate lets it in."""

    vectors: Handover
    index: int
    gate: Linear
    activation: Activation
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        vector = self.vectors.get()[self.index]
        if x.rows.selected:
            vector = ops.select_outputs(vector)
        gated = ops.gate(vector, ops.linear(x, self.gate), self.activation)
        return ops.add(x, self.norm(ops, ops.linear(gated, self.projection)))


@dataclass(frozen=True)
class ScaledLayer(SandwichLayer):
    """The whole stream is multiplied by a learned number at the end.

    A layer that only reads keys leaves nothing for later tokens, and nor do those after it. So it
    computes only the rows that the batch wants results for, which spares most of a prompt's work.
    """

    per_layer_input: PerLayerInput | None
    scalar: Vector
    only_reads: bool

    def mix(self, ops: Ops, x: Tensor, angles: Angles) -> Tensor:
        if not self.only_reads:
            return super().mix(ops, x, angles)
        return ops.spread_outputs(super().mix(ops, ops.select_outputs(x), angles))

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        if self.only_reads and not x.rows.selected:  # a pipeline hands on a row for each token
            return ops.spread_outputs(self.feed_forward(ops, ops.select_outputs(x)))
        x = super().feed_forward(ops, x)
        if self.per_layer_input:
            x = self.per_layer_input(ops, x)
        return ops.scale(x, self.scalar)


@dataclass(frozen=True)
class SparseLayer(ScaledLayer):
    """Experts run beside the MLP. Each of the two results is normalised before they are added."""

    experts: FeedForward
    after_dense: Norm
    after_experts: Norm
    feed_forwards = ("mlp", "experts")

    def unscaled_mlp(self, ops: Ops, x: Tensor) -> Tensor:
        dense = self.after_dense(ops, super().unscaled_mlp(ops, x))
        return ops.add(dense, self.after_experts(ops, self.experts(ops, x, None)))
