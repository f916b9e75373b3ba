"""`Ops` as kernel launches. Nothing here waits for the device, so a pass can be captured.

The reference's pass over no rows has checked every shape already. Many results are deferred: see
values.py. Weights are still taken when an operation is called, so always in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from selfright.backends.cuda import attention, products
from selfright.backends.cuda.attention import Attender, Source
from selfright.backends.cuda.device import Device
from selfright.backends.cuda.heads import HeadPlacer, Normalized, Projected, Rotation, Turned
from selfright.backends.cuda.kernels import experts as expert_kernels
from selfright.backends.cuda.kernels import heads, recurrent, rowwise
from selfright.backends.cuda.products import Grouping, Product
from selfright.backends.cuda.staging import Staged
from selfright.backends.cuda.store import Held, Store
from selfright.backends.cuda.values import Deferred, converted, stored_as
from selfright.backends.cuda.weights import Constant, Stack, can_join
from selfright.backends.interface import BackendOptions, Batch
from selfright.backends.torch.exchange import Exchanges
from selfright.backends.torch.step import Needs
from selfright.backends.torch.trace import OUTPUTS, TOKENS, Rows, Traced
from selfright.ops import Activation, Attention, DeltaRule, Expert, Rope, Router
from selfright.ops.matrices import Linear, Matrix, Vector

_COLUMNS = 1024  # of one row, for one program


@dataclass
class Recorded:
    """What every pass of one program shares."""

    options: BackendOptions
    needs: Needs
    store: Store
    layers: Sequence[Any]  # the cache's, in the order of their use
    weights: list[Any] = field(default_factory=list)  # likewise; the first pass fills it in
    expert_floats: int = 0  # the most that one row needs while its experts run


def _rows(x: Traced) -> tuple[torch.Tensor, int]:
    return x.data, x.data.stride(0)


def _parts(product: Product, layers: Sequence[Linear]) -> list[Traced]:
    """Each layer's columns of a joined product, which runs when the first of them is wanted."""
    whole, start, parts = cache(product.compute), 0, []

    def part(columns: range, dtype: Any) -> torch.Tensor:
        return converted(whole()[:, columns.start : columns.stop], dtype)

    for layer in layers:
        columns = range(start, start := start + layer.matrix.outputs)
        parts.append(Deferred(len(columns), partial(part, columns), Projected(product, columns)))
    return list(parts)


class CudaOps(Exchanges):
    def __init__(
        self, recorded: Recorded, device: Device, staged: Staged, batch: Batch, adapted: bool
    ) -> None:
        options = recorded.options
        super().__init__(Traced, options.group, recorded.needs, len(staged.tokens), device.name)
        self._recorded = recorded
        self._on = device
        self._staged = staged
        self._batch = batch
        self._layers = iter(recorded.layers)
        self._weights_used = 0
        self._exact, self._page_size = options.exact, options.page_size
        self._product = partial(Product, device, options.exact)
        self._placer = HeadPlacer(device, staged.places)
        counters = self._table("arrivals", [0] * attention.ENOUGH_PROGRAMS, torch.int32)
        self._attender = Attender(device, options.exact, staged, counters)
        self._by_adapter: dict[Rows | None, Grouping] = {}
        if adapted:
            for rows, slots in [(TOKENS, staged.token_adapters), (OUTPUTS, staged.output_adapters)]:
                self._by_adapter[rows] = products.group(device, slots, recorded.store.slots)

    def _weight(self, key: Hashable, make: Callable[[], Held]) -> Held:
        weights = self._recorded.weights
        if self._weights_used == len(weights):
            weights.append(self._recorded.store.share(key, make()))
        self._weights_used += 1
        weight: Held = weights[self._weights_used - 1]
        return weight

    def _stack(self, *matrices: Matrix, joined: int = 1) -> Stack:
        return self._weight((matrices, joined), lambda: Stack(matrices, joined))

    def _vector(self, vector: Vector | None) -> torch.Tensor | None:
        if vector is None:
            return None
        return self._weight(
            vector, lambda: Constant(vector.size, torch.float32, vector.read)
        ).tensor

    def _table(self, key: Hashable, values: Any, dtype: Any) -> torch.Tensor:
        return self._weight(
            key, lambda: Constant(len(values), dtype, lambda: np.array(values))
        ).tensor

    def _biases(self, layers: Sequence[Linear]) -> torch.Tensor | None:
        if not any(layer.bias for layer in layers):
            return None
        parts = tuple(layer.bias or layer.matrix.outputs for layer in layers)

        def read() -> Any:
            return np.concatenate([np.zeros(p) if isinstance(p, int) else p.read() for p in parts])

        size = sum(layer.matrix.outputs for layer in layers)
        return self._weight(parts, lambda: Constant(size, torch.float32, read)).tensor

    def _input_to(self, stack: Stack, x: Traced) -> torch.Tensor:
        return stored_as(x, products.input_dtype(stack, self._exact))

    def _project(self, x: Traced, *layers: Linear) -> Product:
        """One product for layers that can be joined."""
        matrices = [layer.matrix for layer in layers]
        stack = self._stack(*matrices, joined=len(layers))
        inputs = self._input_to(stack, x)
        added = self._adapters_add(inputs, matrices, self._by_adapter.get(x.rows))
        return self._product(inputs, stack, bias=self._biases(layers), added=added)

    def _adapters_add(
        self, x: torch.Tensor, matrices: Sequence[Matrix], grouping: Grouping | None
    ) -> torch.Tensor | None:
        updates = self._recorded.store.updates
        if grouping is None or not any(matrix in updates for matrix in matrices):
            return None
        parts = []
        for matrix in matrices:
            if update := updates.get(matrix):
                narrow = self._product(x, update[0], grouping).compute()
                parts.append(self._product(narrow, update[1], grouping).compute(zeroed=True))
            else:
                parts.append(self._on.empty(len(x), matrix.outputs).zero_())
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def embed(self, table: Matrix, scale: float = 1.0, first: int | None = None) -> Traced:
        batch, upload = self._batch, self._on.upload
        out = products.look_up(
            self._on, self._stack(table), self._staged.tokens, -(first or 0), scale
        )
        if batch.embedded_rows is not None and batch.embeddings is not None:
            supplied = np.zeros_like(batch.embeddings) if first else batch.embeddings
            out.index_copy_(0, upload(batch.embedded_rows).long(), upload(supplied).float())
        return Traced(out)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Traced:
        positions = self._staged.positions
        return Traced(products.look_up(self._on, self._stack(table), positions, offset, 1))

    def input(self, index: int, width: int) -> Traced:
        if self._rows == 0:
            return Traced(self._on.empty(0, width))
        return Traced(self._on.upload(self._batch.inputs[index]).float())

    def select_outputs(self, x: Traced) -> Traced:
        return Traced(x.data.index_select(0, self._staged.outputs))

    def merge_rows(self, x: Traced, factor: int) -> Traced:
        return Traced(x.data.contiguous().view(len(x.data) // factor, x.width * factor))

    def split(self, x: Traced, widths: Sequence[int]) -> list[Traced]:
        return [Traced(part) for part in x.data.split(list(widths), 1)]

    def linear(
        self,
        x: Traced,
        layer: Linear,
        activation: Activation | None = None,
        residual: Traced | None = None,
    ) -> Traced:
        compute = partial(self._project(x, layer).compute, activation=activation)
        if residual is None:
            return Deferred(layer.matrix.outputs, compute)
        return Traced(compute(residual=residual.data))

    def linears(self, x: Traced, layers: Sequence[Linear]) -> list[Traced]:
        runs: list[list[Linear]] = []
        for layer in layers:
            if runs and can_join(runs[-1][0].matrix, layer.matrix):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        return [part for run in runs for part in _parts(self._project(x, *run), run)]

    def head_linear(self, x: Traced, matrices: Sequence[Matrix]) -> Traced:
        stack = self._stack(*matrices)
        product = self._product(self._input_to(stack, x), stack)
        return Deferred(stack.count * stack.outputs, product.compute)

    def gated_linear(self, x: Traced, gate: Linear, up: Linear, activation: Activation) -> Traced:
        if not can_join(gate.matrix, up.matrix):
            return self.gate(self.linear(x, up), self.linear(x, gate), activation)
        compute = partial(self._project(x, gate, up).compute, activation=activation, gated=True)
        return Deferred(up.matrix.outputs, compute)

    def rms_norm(self, x: Traced, weight: Vector, eps: float) -> Traced:
        gains = self._vector(weight)
        compute = partial(self._normalize, x, gains, None, float(eps))
        return Deferred(x.width, compute, Normalized(x, gains, float(eps)))

    def layer_norm(self, x: Traced, weight: Vector, bias: Vector, eps: float) -> Traced:
        vectors = self._vector(weight), self._vector(bias)
        return Deferred(x.width, partial(self._normalize, x, *vectors, float(eps)))

    def _normalize(
        self, x: Traced, weight: torch.Tensor, bias: torch.Tensor | None, eps: float, dtype: Any
    ) -> torch.Tensor:
        out, block = self._on.empty(*x.data.shape, dtype=dtype), next_power_of_2(len(weight))
        self._on.launch(
            rowwise.norm, (len(out), x.width // len(weight)), *_rows(x), weight, bias, out, eps,
            SIZE=len(weight), BLOCK=block, num_warps=min(8, cdiv(block, 256)),
        )  # fmt: skip
        return out

    def add(self, a: Traced, b: Traced) -> Traced:
        return Traced(torch.add(a.data, b.data, out=self._on.empty(*a.data.shape)))

    def gate(self, x: Traced, gate: Traced, activation: Activation) -> Traced:
        def compute(dtype: Any) -> torch.Tensor:
            out = self._on.empty(*x.data.shape, dtype=dtype)
            self._on.launch(
                rowwise.gate, (len(out), cdiv(x.width, _COLUMNS)), *_rows(x), *_rows(gate), out,
                WIDTH=x.width, ONE_GATE=int(gate.width == 1), ACTIVATION=activation, BLOCK=_COLUMNS,
            )  # fmt: skip
            return out

        return Deferred(x.width, compute)

    def rope_angles(self, rope: Rope) -> Traced:
        count = len(rope.frequencies)
        frequencies = self._table((rope, "frequencies"), rope.frequencies, torch.float32)
        axes = self._table(rope, [0] * count if rope.axes is None else rope.axes, torch.int32)
        out = self._on.empty(self._rows, 2 * count)
        self._on.launch(
            heads.rope_angles, (self._rows,),
            self._staged.rope_positions, self._rows, frequencies, axes, float(rope.scale), out,
            HALF=count, BLOCK=next_power_of_2(count), num_warps=2,
        )  # fmt: skip
        return Traced(out)

    def rope(self, x: Traced, angles: Traced, head_dim: int, interleaved: bool = False) -> Traced:
        turned = Turned(x, Rotation(angles, head_dim, interleaved))
        return Deferred(x.width, partial(self._placer.turn, *turned), turned)

    def paged_attention(self, q: Traced, k: Traced, v: Traced, spec: Attention) -> Traced:
        layers, page_size = (next(self._layers), next(self._layers)), self._page_size
        queries = self._placer.place(q, k, v, spec, self._attender.input_dtype, *layers)
        return self._attend(spec, page_size, queries, *map(Source.cached, layers))

    def latent_attention(
        self, q_latent: Traced, q_rope: Traced, latent: Traced, k_rope: Traced, scale: float
    ) -> Traced:
        layer = next(self._layers)
        self._placer.write(Traced(torch.cat([latent.data, k_rope.data], 1)), layer)
        spec = Attention(q_latent.width // latent.width, 1, latent.width, scale)
        queries, turned = (stored_as(x, self._attender.input_dtype) for x in (q_latent, q_rope))
        return self._attend(spec, self._page_size, queries, Source.cached(layer), Source(), turned)

    def dense_attention(self, q: Traced, k: Traced, v: Traced, spec: Attention) -> Traced:
        queries, *rest = (stored_as(x, self._attender.input_dtype) for x in (q, k, v))
        return self._attend(spec, 0, queries, *(Source(rows, rows.stride(0)) for rows in rest))

    def _attend(
        self,
        spec: Attention,
        page_size: int,
        q: torch.Tensor,
        keys: Source,
        values: Source,
        q_rope: torch.Tensor | None = None,
    ) -> Traced:
        attend = partial(self._attender.attend, spec, page_size, q, keys, values, q_rope)
        return Deferred(q.shape[1], attend)

    def causal_conv(self, x: Traced, weight: Vector) -> Traced:
        staged, slots, out = self._staged, next(self._layers).values, self._on.empty(*x.data.shape)
        tails = slots.index_select(0, staged.state_in.clamp(min=0))
        self._on.launch(
            recurrent.causal_conv, (len(out), cdiv(x.width, _COLUMNS)),
            *_rows(x), self._vector(weight), out, tails, slots,
            staged.sequence_of, staged.row_starts, staged.state_in, staged.state_out,
            WIDTH=x.width, TAPS=weight.size // x.width, BLOCK=_COLUMNS,
        )  # fmt: skip
        return Traced(out)

    def gated_delta(
        self, q: Traced, k: Traced, v: Traced, a: Traced, b: Traced, spec: DeltaRule
    ) -> Traced:
        staged, out = self._staged, self._on.empty(*v.data.shape)
        self._on.launch(
            recurrent.gated_delta,
            (len(staged.computed), spec.value_heads, cdiv(spec.value_dim, 32)),
            *(each for tensor in (q, k, v, a, b) for each in _rows(tensor)),
            self._vector(spec.a_log), self._vector(spec.dt_bias), out, next(self._layers).values,
            staged.row_starts, staged.state_in, staged.state_out, spec.key_dim**-0.5,
            SHARE=spec.value_heads // spec.key_heads, KEY_DIM=spec.key_dim, DIM=spec.value_dim,
            BLOCK_K=next_power_of_2(spec.key_dim), BLOCK_V=32,
        )  # fmt: skip
        return Traced(out)

    def experts(
        self,
        x: Traced,
        logits: Traced,
        router: Router,
        experts: Sequence[Expert | None],
        activation: Activation,
    ) -> Traced:
        here = {index: expert for index, expert in enumerate(experts) if expert}
        out = self._on.empty(len(logits.data), x.width)
        if not here:
            return Traced(out.zero_())
        floats = router.top_k * (3 * next(iter(here.values())).up.outputs + x.width)
        self._recorded.expert_floats = max(self._recorded.expert_floats, floats)

        chosen, weights = self._route(logits, router)
        ids = self._table(tuple(here), [*here], torch.int32)
        reordered = any(m.input_order for e in here.values() for m in (e.gate, e.up, e.down))
        grouping = products.group(self._on, chosen, ids, reordered)
        hidden = self._expand(x, [*here.values()], grouping, activation)
        downs = self._stack(*(expert.down for expert in here.values()))
        down = self._product(self._input_to(downs, hidden), downs, grouping)
        results = down.compute(zeroed=len(here) < len(experts))
        self._on.launch(
            expert_kernels.combine, (len(out), cdiv(x.width, _COLUMNS)), results, weights, out,
            WIDTH=x.width, TOP_K=router.top_k, BLOCK=_COLUMNS,
        )  # fmt: skip
        return Traced(out)

    def _expand(
        self, x: Traced, experts: Sequence[Expert], grouping: Grouping, activation: Activation
    ) -> Traced:
        """The first half of the experts' gated MLPs, with a row for each of a row's choices."""

        def product(matrices: Sequence[Matrix], joined: int = 1) -> Product:
            stack = self._stack(*matrices, joined=joined)
            return self._product(self._input_to(stack, x), stack, grouping)

        if all(can_join(expert.gate, expert.up) for expert in experts):
            both = product([m for expert in experts for m in (expert.gate, expert.up)], 2)
            compute = partial(both.compute, activation=activation, gated=True)
            return Deferred(experts[0].up.outputs, compute)
        gates, ups = product([e.gate for e in experts]), product([e.up for e in experts])
        return self.gate(Traced(ups.compute()), Traced(gates.compute()), activation)

    def _route(self, logits: Traced, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
        shape, size = (len(logits.data), router.top_k), logits.width // router.groups
        chosen, weights = self._on.empty(*shape, dtype=torch.int32), self._on.empty(*shape)
        self._on.launch(
            expert_kernels.route, shape[:1],
            *_rows(logits), self._vector(router.bias), chosen, weights, float(router.scale),
            TOP_K=router.top_k, SOFTMAX=router.scoring == "softmax", NORMALIZE=router.normalize,
            GROUPS=router.groups, TOP_GROUPS=router.top_groups, SIZE=size,
            BLOCK_G=next_power_of_2(router.groups), BLOCK_S=next_power_of_2(size),
            BLOCK_K=next_power_of_2(router.top_k), num_warps=1,
        )  # fmt: skip
        return chosen, weights
