"""`Ops`, computed eagerly.

Each operation works in float64 and rounds its result to float32 once. So it is a yardstick for
float32 kernels, and the order in which PyTorch adds (which varies with the batch) all but never
reaches a result's bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from selfright.backends.interface import BackendOptions
from selfright.backends.torch.cache import PagedRows, StateSlots
from selfright.backends.torch.exchange import Exchanges
from selfright.backends.torch.formulas import ACTIVATIONS, attend, route, turn, unit_length
from selfright.backends.torch.step import Needs, Step, indices
from selfright.backends.torch.trace import Traced
from selfright.backends.torch.weights import Weights
from selfright.ops import Activation, Attention, DeltaRule, Expert, Rope, Router
from selfright.ops.matrices import Linear, Matrix, Vector

_Layer = TypeVar("_Layer", PagedRows, StateSlots)


class Value(Traced):
    """float32 numbers, held as float64."""

    def __init__(self, data: torch.Tensor) -> None:
        super().__init__(data.flatten(1).float().double())

    def heads(self, *shape: int) -> torch.Tensor:
        return self.data.unflatten(1, shape)

    def blank(self, width: int) -> torch.Tensor:
        return self.data.new_zeros((len(self.data), width))


def _same_width(a: Value, b: Value) -> None:
    if a.width != b.width:
        raise ValueError(f"the widths {a.width} and {b.width} must be equal")


class TorchOps(Exchanges):
    """One pass. The first, over an empty step, fills in `needs` and `layers` for the rest."""

    def __init__(
        self,
        step: Step,
        weights: Weights,
        needs: Needs,
        layers: list[PagedRows | StateSlots],
        options: BackendOptions,
    ) -> None:
        super().__init__(Value, options.group, needs, len(step.positions), "cpu")
        self._step = step
        self._weights = weights
        self._weight = weights.get if step.spans else weights.declare
        self._layers = layers
        self._layers_used = 0
        self._cache_dtype = options.cache_dtype

    def _layer(self, declared: _Layer) -> _Layer:
        """The next cache layer, which is `declared` on the first pass."""
        if self._layers_used == len(self._layers):
            self._layers.append(declared)
        layer = self._layers[self._layers_used]
        self._layers_used += 1
        assert isinstance(layer, type(declared))
        return layer

    def _paged(self, heads: int, width: int) -> PagedRows:
        self._needs.paged = True
        return self._layer(PagedRows(heads, width, self._cache_dtype))

    def _state(self, *shape: int) -> StateSlots:
        self._needs.state = True
        return self._layer(StateSlots(*shape))

    def _project(self, x: torch.Tensor, layer: Linear) -> torch.Tensor:
        matrix, bias = layer.matrix, layer.bias
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"{matrix.name} takes {matrix.inputs} inputs, not {x.shape[1]}")
        if bias is not None and bias.size != matrix.outputs:
            raise ValueError(f"{bias.name} has {bias.size} values, not {matrix.outputs}")
        product = x @ self._weight(matrix).T
        return product if bias is None else product + self._weight(bias)

    def _adapt(self, x: Value, matrix: Matrix, result: torch.Tensor) -> None:
        if x.rows and not self._step.spans:
            self._weights.adaptable[matrix] = None
        slots = self._step.adapters(x.rows)
        for slot, updates in self._weights.adapters.items():
            if matrix in updates:
                down, up = (torch.tensor(half).double() for half in updates[matrix])
                rows = indices(np.flatnonzero(slots == slot))
                result[rows] += x.data[rows] @ down.T @ up.T

    def embed(self, table: Matrix, scale: float = 1.0, first: int | None = None) -> Value:
        self._needs.tokens = table.outputs if first is None else 2**31 - 1
        self._needs.embedding_width = table.inputs
        batch = self._step.batch
        ids = indices(batch.tokens) - (first or 0)
        here = (ids >= 0) & (ids < table.outputs)
        rows = torch.where(here[:, None], self._weight(table)[ids * here] * scale, 0)
        if batch.embedded_rows is not None:
            supplied = 0 if first else torch.tensor(batch.embeddings).double()
            rows[indices(batch.embedded_rows)] = supplied
        return Value(rows)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Value:
        self._needs.positions = table.outputs - offset
        return Value(self._weight(table)[indices(self._step.positions + offset)])

    def input(self, index: int, width: int) -> Value:
        self._needs.input_widths[index] = width
        if not self._step.spans:
            return Value(torch.zeros(0, width))
        return Value(torch.tensor(self._step.batch.inputs[index]))

    def select_outputs(self, x: Value) -> Value:
        return Value(x.data[indices(self._step.batch.outputs)])

    def merge_rows(self, x: Value, factor: int) -> Value:
        return Value(x.data.reshape(len(x.data) // factor, x.width * factor))

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        return [Value(part) for part in x.data.split(list(widths), 1)]

    def linear(
        self,
        x: Value,
        layer: Linear,
        activation: Activation | None = None,
        residual: Value | None = None,
    ) -> Value:
        result = self._project(x.data, layer)
        self._adapt(x, layer.matrix, result)
        if activation is not None:
            result = ACTIVATIONS[activation](result)
        return Value(result) if residual is None else self.add(Value(result), residual)

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        return [self.linear(x, layer) for layer in layers]

    def head_linear(self, x: Value, matrices: Sequence[Matrix]) -> Value:
        heads = zip(x.heads(len(matrices), -1).unbind(1), matrices, strict=True)
        return Value(torch.cat([self._project(head, Linear(matrix)) for head, matrix in heads], 1))

    def gated_linear(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        gates, ups = self.linears(x, [gate, up])
        _same_width(gates, ups)
        return self.gate(ups, gates, activation)

    def rms_norm(self, x: Value, weight: Vector, eps: float) -> Value:
        runs = x.heads(-1, weight.size)
        scale = torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
        return Value(runs * scale * self._weight(weight))

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, eps: float) -> Value:
        return Value(F.layer_norm(x.data, [x.width], self._weight(weight), self._weight(bias), eps))

    def add(self, a: Value, b: Value) -> Value:
        _same_width(a, b)
        return Value(a.data + b.data)

    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        if gate.width != 1:
            _same_width(x, gate)
        return Value(x.data * ACTIVATIONS[activation](gate.data))

    def rope_angles(self, rope: Rope) -> Value:
        positions = self._step.batch.rope_positions
        if positions is None:
            positions = np.tile(self._step.positions, (3, 1))
        axes = np.zeros(len(rope.frequencies), int) if rope.axes is None else rope.axes
        # The product is rounded to float32, as it was when the models were trained.
        angles = torch.tensor(positions[axes].T.astype(np.float32) * rope.frequencies).double()
        return Value(torch.cat([angles.cos(), angles.sin()], 1) * rope.scale)

    def rope(self, x: Value, angles: Value, head_dim: int, interleaved: bool = False) -> Value:
        if angles.width > head_dim:
            raise ValueError(f"cannot turn {angles.width} columns of a head of {head_dim}")
        return Value(turn(x.heads(-1, head_dim), angles.data, interleaved))

    def paged_attention(self, q: Value, k: Value, v: Value, spec: Attention) -> Value:
        queries, new_keys, new_values = _attention_heads(q, k, v, spec)
        keys = self._paged(spec.kv_heads, spec.head_dim)
        values = self._paged(spec.kv_heads, spec.head_dim)
        for span in self._step.spans:
            keys.write(span.new_places, new_keys[span.rows])
            values.write(span.new_places, new_values[span.rows])
        result = q.blank(q.width)
        for span in self._step.spans:
            context = keys.read(span.places), values.read(span.places)
            result[span.rows] = attend(queries[span.rows], *context, spec.scale, window=spec.window)
        return Value(result)

    def latent_attention(
        self, q_latent: Value, q_rope: Value, latent: Value, k_rope: Value, scale: float
    ) -> Value:
        heads = q_latent.width // latent.width
        queries = torch.cat(
            [q_latent.heads(heads, latent.width), q_rope.heads(heads, k_rope.width)], -1
        )
        new_rows = torch.cat([latent.data, k_rope.data], 1)[:, None]
        cache = self._paged(1, latent.width + k_rope.width)
        for span in self._step.spans:
            cache.write(span.new_places, new_rows[span.rows])
        result = q_latent.blank(q_latent.width)
        for span in self._step.spans:
            keys = cache.read(span.places)
            result[span.rows] = attend(queries[span.rows], keys, keys[..., : latent.width], scale)
        return Value(result)

    def dense_attention(self, q: Value, k: Value, v: Value, spec: Attention) -> Value:
        queries, keys, values = _attention_heads(q, k, v, spec)
        result = q.blank(q.width)
        for rows in (span.rows for span in self._step.spans):
            result[rows] = attend(queries[rows], keys[rows], values[rows], spec.scale, causal=False)
        return Value(result)

    def causal_conv(self, x: Value, weight: Vector) -> Value:
        filters = self._weight(weight).unflatten(0, (x.width, -1))
        taps = filters.shape[1]
        tails = self._state(taps - 1, x.width)
        result = x.blank(x.width)
        for span in self._step.spans:
            padded = torch.cat([tails.read(span.state_in), x.data[span.rows]])
            result[span.rows] = (padded.unfold(0, taps, 1) * filters).sum(-1)
            for row, slot in enumerate(span.state_out):
                tails.write(slot, padded[row + 1 : row + taps])
        return Value(F.silu(result))

    def gated_delta(
        self, q: Value, k: Value, v: Value, a: Value, b: Value, spec: DeltaRule
    ) -> Value:
        heads = spec.value_heads
        if heads % spec.key_heads:
            raise ValueError(f"{heads} value heads cannot share {spec.key_heads} key heads")
        key_head = torch.arange(heads) // (heads // spec.key_heads)
        queries = unit_length(q.heads(spec.key_heads, spec.key_dim))[:, key_head]
        keys = unit_length(k.heads(spec.key_heads, spec.key_dim))[:, key_head]
        values = v.heads(heads, spec.value_dim)
        rate = self._weight(spec.a_log).exp() * F.softplus(a.data + self._weight(spec.dt_bias))
        decays, betas = torch.exp(-rate).unflatten(1, (heads, 1, 1)), b.heads(heads, 1).sigmoid()

        states = self._state(heads, spec.key_dim, spec.value_dim)
        result = torch.zeros_like(values)
        for span in self._step.spans:
            state = states.read(span.state_in)
            for row, slot in enumerate(span.state_out, span.rows.start):
                state = state * decays[row]
                error = (values[row] - (keys[row, ..., None] * state).sum(1)) * betas[row]
                # Rounded as a slot would round it, so that a step may end after any token.
                state = (state + keys[row, ..., None] * error[:, None]).float().double()
                result[row] = (queries[row, ..., None] * state).sum(1)
                states.write(slot, state)
        return Value(result * spec.key_dim**-0.5)

    def experts(
        self,
        x: Value,
        logits: Value,
        router: Router,
        experts: Sequence[Expert | None],
        activation: Activation,
    ) -> Value:
        if logits.width != len(experts):
            raise ValueError(f"{logits.width} logits cannot route {len(experts)} experts")
        eligible = len(experts) // router.groups * min(router.top_groups, router.groups)
        if not 0 < router.top_k <= eligible:
            raise ValueError(f"cannot choose {router.top_k} of {eligible} eligible experts")
        bias = 0.0 if router.bias is None else self._weight(router.bias)
        chosen, weights = route(logits.data, router, bias)
        result = x.blank(x.width)
        for index, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == index)
            # The first pass must meet every expert.
            if expert and (len(rows) or not self._step.spans):
                gate, up, down = Linear(expert.gate), Linear(expert.up), Linear(expert.down)
                hidden = self.gated_linear(Value(x.data[rows]), gate, up, activation)
                result[rows] += self.linear(hidden, down).data * weights[rows, ranks, None]
        return Value(result)


def _attention_heads(
    q: Value, k: Value, v: Value, spec: Attention
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if spec.heads % spec.kv_heads:
        raise ValueError(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads")
    shared = (spec.kv_heads, spec.head_dim)
    return q.heads(spec.heads, spec.head_dim), k.heads(*shared), v.heads(*shared)
