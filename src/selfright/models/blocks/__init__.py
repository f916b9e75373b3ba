"""The blocks that families are put together from.

A block's `share` is one rank's part of it: the results of all ranks' parts add up to its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from selfright.models.blocks.shard import Shard
from selfright.models.source import Scope, outputs_of, split_outputs, values_of
from selfright.ops import Activation, Attention, Ops, Rope, Tensor
from selfright.ops.matrices import Linear, Vector
from selfright.weights.precision import Role, with_role

Angles = Mapping[Rope, Tensor]
Norm = Callable[[Ops, Tensor], Tensor]


class Mixer(Protocol):
    """The half of a layer in which tokens see each other. It adds `residual` to its result."""

    @property
    def rope(self) -> Rope | None: ...

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor: ...


class FeedForward(Protocol):
    """The half of a layer that takes each token alone. It adds `residual` to its result."""

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor: ...


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector
    eps: float

    def zero_centred(self) -> RMSNorm:
        """For checkpoints that store each weight less one."""
        return RMSNorm(self.weight.map(lambda weight: weight + 1), self.eps)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class LayerNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        older = (scope / "gamma").exists()  # as the first BERT checkpoints name them
        self.weight = (scope / ("gamma" if older else "weight")).vector(size)
        self.bias = (scope / ("beta" if older else "bias")).vector(size)
        self.eps = eps

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class MLP:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        return ops.linear(ops.linear(x, self.up, self.activation), self.down, residual=residual)

    def share(self, shard: Shard) -> MLP:
        part = shard.part(self.up.matrix.outputs, "columns in an MLP")
        return replace(self, up=outputs_of(self.up, part), down=shard.inputs_of(self.down, part))


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    @classmethod
    def load(
        cls,
        scope: Scope,
        hidden: int,
        inner: int,
        activation: Activation,
        bias: bool = False,
        down_role: Role = "projection",
    ) -> GatedMLP:
        return cls(
            (scope / "gate_proj").linear(inner, hidden, bias),
            (scope / "up_proj").linear(inner, hidden, bias),
            (scope / "down_proj").linear(hidden, inner, bias, down_role),
            activation,
        )

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        inner = ops.gated_linear(x, self.gate, self.up, self.activation)
        return ops.linear(inner, self.down, residual=residual)

    def share(self, shard: Shard) -> GatedMLP:
        part = shard.part(self.up.matrix.outputs, "columns in an MLP")
        gate, up = outputs_of(self.gate, part), outputs_of(self.up, part)
        return replace(self, gate=gate, up=up, down=shard.inputs_of(self.down, part))


@dataclass(frozen=True)
class SelfAttention:
    spec: Attention
    qkv: Sequence[Linear]
    output: Linear
    rope: Rope | None = None
    qk_norms: tuple[Norm, Norm] | None = None  # of each head, before rope
    output_gate: Linear | None = None
    causal: bool = True
    sinks: Vector | None = None  # for each head, a score that takes attention and gives no value
    distance_bias: Vector | None = None  # [heads, distances]
    # The input that counts the rows that each sees: after it if causal, or else before and after.
    reach: str | None = None

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        gates = [] if self.output_gate is None else [self.output_gate]
        q, k, v, *gate = ops.linears(x, [*self.qkv, *gates])
        if self.qk_norms is not None:
            q, k = self.qk_norms[0](ops, q), self.qk_norms[1](ops, k)
        if self.rope is not None:
            q = ops.rope(q, angles[self.rope], self.spec.head_dim)
            k = ops.rope(k, angles[self.rope], self.spec.head_dim)
        reach = ops.input(self.reach, 1 if self.causal else 2) if self.reach else None
        if self.causal:
            mixed = ops.paged_attention(q, k, v, self.spec, self.sinks, self.distance_bias, reach)
        else:
            mixed = ops.dense_attention(q, k, v, self.spec, self.distance_bias, reach)
        if gate:
            mixed = ops.gate(mixed, gate[0], "sigmoid")
        return ops.linear(mixed, self.output, residual=residual)

    def share(self, shard: Shard) -> SelfAttention:
        heads = shard.part(self.spec.heads, "attention heads")
        kv_heads = shard.shared_part(self.spec.kv_heads, "key-value heads")
        width, gate, bias = self.spec.head_dim, self.output_gate, self.distance_bias
        parts = zip(self.qkv, (heads, kv_heads, kv_heads), strict=True)
        return replace(
            self,
            spec=replace(self.spec, heads=len(heads), kv_heads=len(kv_heads)),
            qkv=[outputs_of(layer, part, width) for layer, part in parts],
            output=shard.inputs_of(self.output, heads, width),
            output_gate=None if gate is None else outputs_of(gate, heads, width),
            sinks=self.sinks and values_of(self.sinks, heads),
            distance_bias=bias and values_of(bias, heads, bias.size // self.spec.heads),
        )


def load_qkv(scope: Scope, hidden: int, queries: int, keys: int, bias: bool) -> list[Linear]:
    return [
        (scope / "q_proj").linear(queries, hidden, bias),
        (scope / "k_proj").linear(keys, hidden, bias),
        (scope / "v_proj").linear(keys, hidden, bias, role="values"),
    ]


def split_qkv(fused: Linear, queries: int, keys: int) -> list[Linear]:
    q, k, v = split_outputs(fused, queries, keys, keys)
    return [q, k, Linear(with_role(v.matrix, "values"), v.bias)]


@dataclass(frozen=True)
class Layer:
    """Each half normalises its input, and adds its result to it."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward

    def mix(self, ops: Ops, x: Tensor, angles: Angles) -> Tensor:
        return self.mixer(ops, self.mixer_norm(ops, x), angles, x)

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mlp(ops, self.mlp_norm(ops, x), x)


class PostNormLayer(Layer):
    """Each half adds its result to its input, and normalises the sum."""

    def mix(self, ops: Ops, x: Tensor, angles: Angles) -> Tensor:
        return self.mixer_norm(ops, self.mixer(ops, x, angles, x))

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mlp_norm(ops, self.mlp(ops, x, x))


def run_layers(ops: Ops, x: Tensor, layers: Sequence[Layer], select_outputs: bool) -> Tensor:
    ropes = dict.fromkeys(layer.mixer.rope for layer in layers)
    angles = {rope: ops.rope_angles(rope) for rope in ropes if rope is not None}
    for layer in layers:
        x = layer.mix(ops, x, angles)
        if select_outputs and layer is layers[-1]:
            x = ops.select_outputs(x)  # no other row matters from here on
        x = layer.feed_forward(ops, x)
    return x
