"""The reference for each operation of `Ops`, which has checked every shape already.

Each operation works in float64 and rounds its result to float32 once. So it is a yardstick for
float32 kernels, and the order in which PyTorch adds (which varies with the batch) all but never
reaches a result's bits. Arguments come by name, except those that are None.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from selfright.backends.interface import Group
from selfright.backends.torch.cache import PagedRows, StateSlots
from selfright.backends.torch.exchange import Exchanges
from selfright.backends.torch.formulas import (
    ACTIVATIONS,
    attend,
    best_tokens,
    clamped_swiglu,
    route,
    turn,
    unit_length,
)
from selfright.backends.torch.replay import Value
from selfright.backends.torch.step import Step, indices
from selfright.backends.torch.weights import Weights
from selfright.ops import Activation, Attention, Clamp, DeltaRule, Expert, Rope, Router, StateSpace
from selfright.ops.matrices import Linear, Matrix, Vector


class Wide(Value):
    """float32 numbers, held as float64."""

    def __init__(self, data: torch.Tensor) -> None:
        super().__init__(data.flatten(1).float().double())

    def heads(self, *shape: int) -> torch.Tensor:
        return self.data.unflatten(1, shape)

    def blank(self, width: int) -> torch.Tensor:
        return self.data.new_zeros((len(self.data), width))


class Reference(Exchanges):
    """The operations, over one step."""

    def __init__(self, step: Step, weights: Weights, group: Group | None) -> None:
        super().__init__(Wide, group, len(step.positions), "cpu")
        self._step = step
        self._weight = weights.get
        self._adapters = weights.adapters

    def _project(self, x: torch.Tensor, layer: Linear) -> torch.Tensor:
        product = x @ self._weight(layer.matrix).T
        return product if layer.bias is None else product + self._weight(layer.bias)

    def _adapt(self, x: Wide, matrix: Matrix, result: torch.Tensor) -> None:
        slots = self._step.adapters(x.rows)
        for slot, updates in self._adapters.items():
            if matrix in updates:
                down, up = (torch.tensor(half).double() for half in updates[matrix])
                rows = indices(np.flatnonzero(slots == slot))
                result[rows] += x.data[rows] @ down.T @ up.T

    def look_up(self, table: Matrix, scale: float, first: int) -> Wide:
        ids = indices(self._step.batch.tokens) - first
        here = (ids >= 0) & (ids < table.outputs)
        return Wide(torch.where(here[:, None], self._weight(table)[ids * here] * scale, 0))

    def embed(self, table: Matrix, scale: float, first: int | None = None) -> Wide:
        batch, rows = self._step.batch, self.look_up(table, scale, first or 0).data
        if batch.embedded_rows is not None:
            supplied = 0 if first else torch.tensor(batch.embeddings).double()
            rows[indices(batch.embedded_rows)] = supplied
        return Wide(rows)

    def embed_positions(self, table: Matrix, offset: int) -> Wide:
        return Wide(self._weight(table)[indices(self._step.positions + offset)])

    def input(self, name: str, width: int) -> Wide:
        return Wide(torch.tensor(self._step.batch.inputs[name]))

    def select_outputs(self, x: Wide) -> Wide:
        return Wide(x.data[indices(self._step.batch.outputs)])

    def spread_outputs(self, x: Wide) -> Wide:
        rows = x.data.new_zeros((len(self._step.positions), x.width))
        return Wide(rows.index_copy_(0, indices(self._step.batch.outputs), x.data))

    def merge_rows(self, x: Wide, factor: int) -> Wide:
        return Wide(x.data.reshape(len(x.data) // factor, x.width * factor))

    def split(self, x: Wide, widths: Sequence[int]) -> list[Wide]:
        return [Wide(part) for part in x.data.split(list(widths), 1)]

    def linear(
        self,
        x: Wide,
        layer: Linear,
        activation: Activation | None = None,
        residual: Wide | None = None,
    ) -> Wide:
        result = self._project(x.data, layer)
        self._adapt(x, layer.matrix, result)
        if activation is not None:
            result = ACTIVATIONS[activation](result)
        return Wide(result) if residual is None else self.add(Wide(result), residual)

    def linears(self, x: Wide, layers: Sequence[Linear]) -> list[Wide]:
        return [self.linear(x, layer) for layer in layers]

    def head_linear(self, x: Wide, matrices: Sequence[Matrix]) -> Wide:
        heads = zip(x.heads(len(matrices), -1).unbind(1), matrices, strict=True)
        return Wide(torch.cat([self._project(head, Linear(matrix)) for head, matrix in heads], 1))

    def gated_linear(self, x: Wide, gate: Linear, up: Linear, activation: Activation) -> Wide:
        gates, ups = self.linears(x, [gate, up])
        return self.gate(ups, gates, activation)

    def rms_norm(self, x: Wide, weight: Vector, eps: float, run: int | None = None) -> Wide:
        runs = x.heads(-1, run or weight.size)
        scale = torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
        return Wide((runs * scale).flatten(1) * self._weight(weight).repeat(x.width // weight.size))

    def layer_norm(self, x: Wide, weight: Vector, bias: Vector, eps: float) -> Wide:
        return Wide(F.layer_norm(x.data, [x.width], self._weight(weight), self._weight(bias), eps))

    def add(self, a: Wide, b: Wide) -> Wide:
        return Wide(a.data + b.data)

    def gate(self, x: Wide, gate: Wide, activation: Activation) -> Wide:
        factors = ACTIVATIONS[activation](gate.data)[..., None]
        return Wide(x.heads(gate.width, x.width // gate.width) * factors)

    def scale(self, x: Wide, factor: Vector) -> Wide:
        return Wide(x.data * self._weight(factor))

    def scale_by_position(self, x: Wide, growth: float, period: int, offset: int) -> Wide:
        periods = (indices(self._step.positions) + offset) // period
        return Wide(x.data * (1 + growth * periods.double().log1p())[:, None])

    def clip(self, x: Wide, low: Vector, high: Vector) -> Wide:
        return Wide(x.data.clamp(self._weight(low), self._weight(high)))

    def soft_cap(self, x: Wide, limit: float) -> Wide:
        return Wide(limit * torch.tanh(x.data / limit))

    def rope_angles(self, rope: Rope) -> Wide:
        positions = self._step.batch.rope_positions
        if positions is None:
            positions = np.tile(self._step.positions, (3, 1))
        axes = np.zeros(len(rope.frequencies), int) if rope.axes is None else rope.axes
        # The product is rounded to float32, as it was when the models were trained.
        angles = torch.tensor(positions[axes].T.astype(np.float32) * rope.frequencies).double()
        return Wide(torch.cat([angles.cos(), angles.sin()], 1) * rope.scale)

    def rope(self, x: Wide, angles: Wide, head_dim: int, interleaved: bool) -> Wide:
        return Wide(turn(x.heads(-1, head_dim), angles.data, interleaved))

    def paged_attention(
        self,
        q: Wide,
        k: Wide,
        v: Wide,
        spec: Attention,
        cache: Sequence[PagedRows],
        sinks: Vector | None = None,
        distance_bias: Vector | None = None,
        ahead: Wide | None = None,
        chunked: bool = False,
        value_dim: int | None = None,
    ) -> Wide:
        queries, new_keys, new_values = _attention_heads(q, k, v, spec)
        keys, values = cache
        sunk = None if sinks is None else self._weight(sinks)
        bias = None if distance_bias is None else self._weight(distance_bias)
        spans = self._step.spans_in(keys.table)
        for span in spans:
            keys.write(span.new_places, new_keys[span.rows])
            values.write(span.new_places, new_values[span.rows])
        result = q.blank(spec.heads * (value_dim or spec.head_dim))
        for span in spans:
            context = keys.read(span.places), values.read(span.places)
            result[span.rows] = attend(
                queries[span.rows],
                *context,
                spec.scale,
                window=spec.window,
                chunk_offsets=indices(self._step.positions[span.rows] % spec.window)
                if chunked and spec.window
                else None,
                sinks=sunk,
                distance_bias=bias,
                reach=None if ahead is None else ahead.data[span.rows],
            )
        return Wide(result)

    def latent_attention(
        self,
        q_latent: Wide,
        q_rope: Wide,
        latent: Wide,
        k_rope: Wide,
        scale: float,
        cache: Sequence[PagedRows],
        selected: Wide | None = None,
    ) -> Wide:
        heads = q_latent.width // latent.width
        queries = torch.cat(
            [q_latent.heads(heads, latent.width), q_rope.heads(heads, k_rope.width)], -1
        )
        new_rows = torch.cat([latent.data, k_rope.data], 1)[:, None]
        (rows,) = cache
        spans = self._step.spans_in(rows.table)
        for span in spans:
            rows.write(span.new_places, new_rows[span.rows])
        result = q_latent.blank(q_latent.width)
        for span in spans:
            keys = rows.read(span.places)
            values = keys[..., : latent.width]
            if selected is None:
                result[span.rows] = attend(queries[span.rows], keys, values, scale)
                continue
            for row in range(span.rows.start, span.rows.stop):
                seen = selected.data[row, : self._step.positions[row] + 1].long()
                result[row] = attend(queries[row, None], keys[seen], values[seen], scale)[0]
        return Wide(result)

    def select_for_attention(
        self, q: Wide, k: Wide, weights: Wide, count: int, cache: Sequence[PagedRows]
    ) -> Wide:
        (rows,) = cache
        spans = self._step.spans_in(rows.table)
        for span in spans:
            rows.write(span.new_places, k.data[span.rows, None])
        queries, result = q.heads(weights.width, k.width), q.blank(count) - 1
        for span in spans:
            keys = rows.read(span.places)[:, 0]
            for row in range(span.rows.start, span.rows.stop):
                seen = keys[: self._step.positions[row] + 1]
                best = best_tokens(queries[row], seen, weights.data[row], count)
                result[row, : len(best)] = best
        return Wide(result)

    def dense_attention(
        self,
        q: Wide,
        k: Wide,
        v: Wide,
        spec: Attention,
        distance_bias: Vector | None = None,
        reach: Wide | None = None,
    ) -> Wide:
        queries, keys, values = _attention_heads(q, k, v, spec)
        bias = None if distance_bias is None else self._weight(distance_bias)
        result = q.blank(q.width)
        for rows in (span.rows for span in self._step.spans):
            result[rows] = attend(
                queries[rows],
                keys[rows],
                values[rows],
                spec.scale,
                causal=False,
                distance_bias=bias,
                reach=None if reach is None else reach.data[rows],
            )
        return Wide(result)

    def write_cache(
        self, k: Wide, v: Wide, spec: Attention, name: str, cache: Sequence[PagedRows]
    ) -> Wide:
        for layer, rows in zip(cache, (k, v), strict=True):
            for span in self._step.spans:
                layer.write(span.new_places, rows.heads(spec.kv_heads, spec.head_dim)[span.rows])
        return k

    def cross_attention(
        self, q: Wide, spec: Attention, name: str, cache: Sequence[PagedRows]
    ) -> Wide:
        queries, result = q.heads(spec.heads, spec.head_dim), q.blank(q.width)
        for rows, places in self._step.encoder_places():
            keys, values = (layer.read(places) for layer in cache)
            for row in range(rows.start, rows.stop):  # there may be more of them than of keys
                result[row] = attend(queries[row, None], keys, values, spec.scale, causal=False)[0]
        return Wide(result)

    def cross_scores(
        self, q: Wide, spec: Attention, name: str, head: int, width: int, cache: Sequence[PagedRows]
    ) -> Wide:
        result = q.blank(width) - torch.inf
        for rows, places in self._step.encoder_places():
            keys = cache[0].read(places[:width])[:, head]
            result[rows, : len(keys)] = q.data[rows] @ keys.T * spec.scale
        return Wide(result)

    def strided_windows(self, even: Wide, odd: Wide) -> Wide:
        before = odd.data.roll(1, 0)
        before[indices(self._step.batch.row_starts[:-1])] = 0
        return Wide(torch.stack([before, even.data, odd.data], 2))

    def conv2d(
        self, x: Wide, layer: Linear, activation: Activation, bands: int, length: int
    ) -> Wide:
        filters = self._weight(layer.matrix).unflatten(1, (-1, 3, 3))
        bias = None if layer.bias is None else self._weight(layer.bias)
        rows = x.heads(-1, filters.shape[1], bands)
        results = [x.blank(rows.shape[1] // 2 * len(filters) * -(-bands // 2))[:0]]
        for span in self._step.spans:
            for run in rows[span.rows].split(-(-length // rows.shape[1])):
                picture = run.flatten(0, 1).permute(1, 2, 0).clone()  # [channel, band, time]
                picture[..., length:] = 0
                convolved = F.conv2d(picture, filters, bias, stride=2, padding=1)
                results.append(convolved.permute(2, 0, 1).reshape(len(run), -1))
        return Wide(ACTIVATIONS[activation](torch.cat(results)))

    def causal_conv(
        self, x: Wide, weight: Vector, cache: Sequence[StateSlots], bias: Vector | None = None
    ) -> Wide:
        return Wide(F.silu(self._convolve(x, weight, bias, cache)))

    def gated_conv(
        self,
        x: Wide,
        before: Wide,
        after: Wide,
        weight: Vector,
        cache: Sequence[StateSlots],
        bias: Vector | None = None,
    ) -> Wide:
        return Wide(after.data * self._convolve(Wide(before.data * x.data), weight, bias, cache))

    def _convolve(
        self, x: Wide, weight: Vector, bias: Vector | None, cache: Sequence[StateSlots]
    ) -> torch.Tensor:
        filters = self._weight(weight).unflatten(0, (x.width, -1))
        taps = filters.shape[1]
        (tails,) = cache
        result = x.blank(x.width)
        for span in self._step.spans:
            padded = torch.cat([tails.read(span.state_in), x.data[span.rows]])
            result[span.rows] = (padded.unfold(0, taps, 1) * filters).sum(-1)
            for row, slot in enumerate(span.state_out):
                tails.write(slot, padded[row + 1 : row + taps])
        return result if bias is None else result + self._weight(bias)

    def gated_delta(
        self,
        q: Wide,
        k: Wide,
        v: Wide,
        a: Wide,
        b: Wide,
        spec: DeltaRule,
        cache: Sequence[StateSlots],
    ) -> Wide:
        heads = spec.value_heads
        key_head = torch.arange(heads) // (heads // spec.key_heads)
        queries = unit_length(q.heads(spec.key_heads, spec.key_dim))[:, key_head]
        keys = unit_length(k.heads(spec.key_heads, spec.key_dim))[:, key_head]
        values = v.heads(heads, spec.value_dim)
        rate = self._weight(spec.a_log).exp() * F.softplus(a.data + self._weight(spec.dt_bias))
        decays, betas = torch.exp(-rate).unflatten(1, (heads, 1, 1)), b.heads(heads, 1).sigmoid()

        (states,) = cache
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
        return Wide(result * spec.key_dim**-0.5)

    def state_space(
        self, x: Wide, b: Wide, c: Wide, dt: Wide, spec: StateSpace, cache: Sequence[StateSlots]
    ) -> Wide:
        group = torch.arange(spec.heads) // (spec.heads // spec.groups)
        writes, reads = (each.heads(spec.groups, spec.state_dim, 1) for each in (b, c))
        values = x.heads(spec.heads, spec.head_dim)
        steps = F.softplus(dt.data + self._weight(spec.dt_bias))
        decays = torch.exp(-self._weight(spec.a_log).exp() * steps)[..., None, None]
        inputs = (values * steps[..., None])[:, :, None]

        (states,) = cache
        result = values * self._weight(spec.skip)[:, None]
        for span in self._step.spans:
            state = states.read(span.state_in)
            for row, slot in enumerate(span.state_out, span.rows.start):
                # Rounded as in gated_delta.
                state = (state * decays[row] + writes[row, group] * inputs[row]).float().double()
                result[row] += (reads[row, group] * state).sum(1)
                states.write(slot, state)
        return Wide(result)

    def experts(
        self,
        x: Wide,
        logits: Wide,
        router: Router,
        experts: Sequence[Expert | None],
        activation: Activation,
        clamp: Clamp | None = None,
        factors: Vector | None = None,
        weigh_inputs: bool = False,
    ) -> Wide:
        bias = 0.0 if router.bias is None else self._weight(router.bias)
        chosen, weights = route(logits.data, router, bias)
        if factors is not None:
            weights = weights * self._weight(factors)[chosen]
        ones = torch.ones_like(weights)
        before, weights = (weights, ones) if weigh_inputs else (ones, weights)
        result = x.blank(x.width)
        for index, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == index)
            if expert is None or not len(rows):
                continue
            inputs = Wide(x.data[rows] * before[rows, ranks, None])
            if expert.gate is None:
                hidden = self.linear(inputs, expert.up, activation)
            elif clamp is None:
                hidden = self.gated_linear(inputs, expert.gate, expert.up, activation)
            else:
                gate, up = self.linears(inputs, [expert.gate, expert.up])
                hidden = Wide(clamped_swiglu(gate.data, up.data, clamp))
            result[rows] += self.linear(hidden, expert.down).data * weights[rows, ranks, None]
        return Wide(result)


def _attention_heads(
    q: Wide, k: Wide, v: Wide, spec: Attention
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    keys, values = (each.heads(spec.kv_heads, each.width // spec.kv_heads) for each in (k, v))
    return q.heads(spec.heads, spec.head_dim), keys, values
