"""`Ops` as kernel launches. Nothing here waits for the device, so a pass can be captured.

The reference's pass over no rows has checked every shape already. Values are float32.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from selfright.backends.cuda import attention, products
from selfright.backends.cuda.attention import Source
from selfright.backends.cuda.device import Device
from selfright.backends.cuda.kernels import experts as expert_kernels
from selfright.backends.cuda.kernels import recurrent, rowwise
from selfright.backends.cuda.staging import Staged
from selfright.backends.cuda.store import Held, Store
from selfright.backends.cuda.weights import Constant, Stack
from selfright.backends.interface import BackendOptions, Batch
from selfright.backends.torch.exchange import Exchanges
from selfright.backends.torch.step import Needs
from selfright.backends.torch.trace import OUTPUTS, TOKENS, Rows, Traced
from selfright.matrices import Linear, Matrix, Vector
from selfright.ops import Activation, Attention, DeltaRule, Expert, Rope, Router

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
        self._multiply = partial(products.multiply, device, options.exact)
        self._attend = partial(attention.attend, device, options.exact, staged)
        self._write = partial(attention.write, device, staged)
        self._by_adapter: dict[Rows | None, products.Grouping] = {}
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

    def _stack(self, *matrices: Matrix) -> Stack:
        return self._weight(matrices, lambda: Stack(matrices))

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

    def _project(self, x: Traced, layer: Linear, **finish: Any) -> Traced:
        added, grouping = None, self._by_adapter.get(x.rows)
        if grouping and (update := self._recorded.store.updates.get(layer.matrix)):
            narrow = self._multiply(x.data, update[0], grouping)
            added = self._multiply(narrow, update[1], grouping, zeroed=True)
        stack, bias = self._stack(layer.matrix), self._vector(layer.bias)
        return Traced(self._multiply(x.data, stack, bias=bias, added=added, **finish))

    def _each_row(self, kernel: Any, x: Traced, *arguments: Any, **constants: Any) -> Traced:
        """Launches kernel(x, its stride, *arguments, out) over blocks of each row."""
        out = self._on.empty(*x.data.shape)
        grid = (len(out), cdiv(x.width, _COLUMNS))
        self._on.launch(
            kernel, grid, *_rows(x), *arguments, out, WIDTH=x.width, BLOCK=_COLUMNS, **constants
        )
        return Traced(out)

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
        return self._project(x, layer, activation=activation, residual=residual and residual.data)

    def linears(self, x: Traced, layers: Sequence[Linear]) -> list[Traced]:
        return [self._project(x, layer) for layer in layers]

    def head_linear(self, x: Traced, matrices: Sequence[Matrix]) -> Traced:
        return Traced(self._multiply(x.data, self._stack(*matrices)))

    def gated_linear(self, x: Traced, gate: Linear, up: Linear, activation: Activation) -> Traced:
        return self._project(x, gate, activation=activation, factor=self._project(x, up).data)

    def rms_norm(self, x: Traced, weight: Vector, eps: float) -> Traced:
        return self.layer_norm(x, weight, None, eps)

    def layer_norm(self, x: Traced, weight: Vector, bias: Vector | None, eps: float) -> Traced:
        out, block = self._on.empty(*x.data.shape), next_power_of_2(weight.size)
        self._on.launch(
            rowwise.norm, (len(out), x.width // weight.size),
            *_rows(x), self._vector(weight), self._vector(bias), out, float(eps),
            SIZE=weight.size, BLOCK=block, num_warps=min(8, cdiv(block, 256)),
        )  # fmt: skip
        return Traced(out)

    def add(self, a: Traced, b: Traced) -> Traced:
        return Traced(torch.add(a.data, b.data, out=self._on.empty(*a.data.shape)))

    def gate(self, x: Traced, gate: Traced, activation: Activation) -> Traced:
        one = int(gate.width == 1)
        return self._each_row(rowwise.gate, x, *_rows(gate), ONE_GATE=one, ACTIVATION=activation)

    def rope_angles(self, rope: Rope) -> Traced:
        count = len(rope.frequencies)
        frequencies = self._table((rope, "frequencies"), rope.frequencies, torch.float32)
        axes = self._table(rope, [0] * count if rope.axes is None else rope.axes, torch.int32)
        positions = self._staged.rope_positions.view(3, self._rows).T.index_select(1, axes)
        angles = positions.float() * frequencies
        return Traced((torch.cat([angles.cos(), angles.sin()], 1) * rope.scale).contiguous())

    def rope(self, x: Traced, angles: Traced, head_dim: int, interleaved: bool = False) -> Traced:
        shape = {"DIM": head_dim, "HALF": angles.width // 2, "INTERLEAVED": interleaved}
        return self._each_row(rowwise.rope, x, *_rows(angles), **shape)

    def paged_attention(self, q: Traced, k: Traced, v: Traced, spec: Attention) -> Traced:
        keys, values = (self._write(new.data, next(self._layers)) for new in (k, v))
        return Traced(self._attend(spec, self._recorded.options.page_size, q.data, keys, values))

    def latent_attention(
        self, q_latent: Traced, q_rope: Traced, latent: Traced, k_rope: Traced, scale: float
    ) -> Traced:
        rows = self._write(torch.cat([latent.data, k_rope.data], 1), next(self._layers))
        spec = Attention(q_latent.width // latent.width, 1, latent.width, scale)
        page_size = self._recorded.options.page_size
        return Traced(self._attend(spec, page_size, q_latent.data, rows, Source(), q_rope.data))

    def dense_attention(self, q: Traced, k: Traced, v: Traced, spec: Attention) -> Traced:
        return Traced(self._attend(spec, 0, q.data, Source(*_rows(k)), Source(*_rows(v))))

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
        out = self._on.empty(*x.data.shape)
        if not here:
            return Traced(out.zero_())
        gates, ups, downs = (
            self._stack(*(getattr(expert, part) for expert in here.values()))
            for part in ("gate", "up", "down")
        )
        floats = router.top_k * (2 * gates.outputs + x.width)
        self._recorded.expert_floats = max(self._recorded.expert_floats, floats)

        chosen, weights = self._route(logits, router)
        grouping = products.group(self._on, chosen, self._table(tuple(here), [*here], torch.int32))
        up = self._multiply(x.data, ups, grouping)
        hidden = self._multiply(x.data, gates, grouping, activation=activation, factor=up)
        results = self._multiply(hidden, downs, grouping, zeroed=len(here) < len(experts))
        self._on.launch(
            expert_kernels.combine, (len(out), cdiv(x.width, _COLUMNS)), results, weights, out,
            WIDTH=x.width, TOP_K=router.top_k, BLOCK=_COLUMNS,
        )  # fmt: skip
        return Traced(out)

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
