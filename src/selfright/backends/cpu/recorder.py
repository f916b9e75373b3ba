"""`Ops` that compute nothing: they note each operation, and then build the native program.

The recorder works out each result's shape. The native builder checks that the shapes agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from selfright import ops
from selfright.backends.cpu import native
from selfright.backends.cpu.activations import Buffer, Tensor, place
from selfright.backends.cpu.weights import WeightStore
from selfright.backends.interface import Group
from selfright.ops.matrices import Floats, Linear, Matrix, Vector


@dataclass(frozen=True)
class _Part:
    """One product of a `linear` operation."""

    x: Tensor
    out: Tensor
    layer: Linear
    up: Linear | None = None
    activation: ops.Activation | None = None
    residual: Tensor | None = None


class Recorder:
    def __init__(self, weights: WeightStore, group: Group | None) -> None:
        self._weights = weights
        self._group = group
        self.adaptable: list[Matrix] = []
        self._calls: list[tuple[str, str, tuple[Any, ...]]] = []
        self._near = "the start"  # the last weight named: where a crash report says it was
        self._scratch_width = 0
        self._expert_scratch_width = 0

    def build(
        self, device: Any, result: Tensor, max_rows: int, max_outputs: int
    ) -> tuple[Any, int]:
        """The native program, and the most bytes that it needs beside weights and cache."""
        uses = [list(_buffers(arguments)) for _, _, arguments in self._calls]
        floats = place([*uses, [result.buffer]], max_rows, max_outputs)
        program = native.module.Program(device, max_rows, max_outputs, floats, result.to_native())
        for name, label, arguments in self._calls:
            getattr(program, name)(label, *map(self._to_native, arguments))
        floats += max_rows * self._scratch_width
        floats += min(max_rows, native.module.EXPERT_ROWS) * self._expert_scratch_width
        return program, 4 * floats

    def embed(self, table: Matrix, scale: float = 1.0, first: int | None = None) -> Tensor:
        return self._note("embed", _new(table.inputs), table, scale, first)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        return self._note("embed_positions", _new(table.inputs), table, offset)

    def input(self, index: int, width: int) -> Tensor:
        return self._note("input", _new(width), index)

    def select_outputs(self, x: Tensor) -> Tensor:
        return self._note("select_outputs", _new(x.width, selected=True), x)

    def merge_rows(self, x: Tensor, factor: int) -> Tensor:
        out = _new(x.width * factor, x.buffer.selected, x.buffer.merged * factor)
        return self._note("merge_rows", out, x)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        if sum(widths) != x.width:
            raise ValueError(f"a width of {x.width} cannot be split into {list(widths)}")
        return [x.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: ops.Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = _like(x, layer.matrix.outputs)
        self._multiply([_Part(x, out, layer, None, activation, residual)])
        return out

    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        parts = [_Part(x, _like(x, layer.matrix.outputs), layer) for layer in layers]
        self._multiply(parts)
        return [part.out for part in parts]

    def head_linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        out = _like(x, sum(matrix.outputs for matrix in matrices))
        inputs = self.split(x, [matrix.inputs for matrix in matrices])
        outputs = self.split(out, [matrix.outputs for matrix in matrices])
        self._multiply(list(map(_Part, inputs, outputs, map(Linear, matrices))), adaptable=False)
        return out

    def gated_linear(
        self, x: Tensor, gate: Linear, up: Linear, activation: ops.Activation
    ) -> Tensor:
        out = _like(x, gate.matrix.outputs)
        self._multiply([_Part(x, out, gate, up, activation)])
        return out

    def rms_norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        return self._note("norm", _like(x), x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, eps: float) -> Tensor:
        return self._note("norm", _like(x), x, weight, bias, eps)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._note("add", _like(a), a, b)

    def gate(self, x: Tensor, gate: Tensor, activation: ops.Activation) -> Tensor:
        return self._note("gate", _like(x), x, gate, _activation(activation))

    def rope_angles(self, rope: ops.Rope) -> Tensor:
        frequencies = rope.frequencies.tolist()
        axes = [0] * len(frequencies) if rope.axes is None else rope.axes.tolist()
        return self._note("rope_angles", _new(2 * len(frequencies)), frequencies, axes, rope.scale)

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> Tensor:
        return self._note("rope", _like(x), x, angles, head_dim, interleaved)

    def paged_attention(self, q: Tensor, k: Tensor, v: Tensor, spec: ops.Attention) -> Tensor:
        return self._attend(q, k, v, spec, causal=True)

    def dense_attention(self, q: Tensor, k: Tensor, v: Tensor, spec: ops.Attention) -> Tensor:
        self._scratch_width = max(self._scratch_width, k.width + v.width)
        return self._attend(q, k, v, spec, causal=False)

    def latent_attention(
        self, q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, scale: float
    ) -> Tensor:
        heads = q_latent.width // latent.width
        q = self._join_heads(q_latent, q_rope, heads)
        k = self._join_heads(latent, k_rope, 1)
        spec = native.module.Attention(heads, 1, scale, 0, True)
        return self._note("attention", _like(q_latent), q, k, None, spec)

    def causal_conv(self, x: Tensor, weight: Vector) -> Tensor:
        by_tap = weight.map(partial(_transpose, rows=x.width))
        return self._note("causal_conv", _like(x), x, by_tap)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, spec: ops.DeltaRule
    ) -> Tensor:
        _expect_width("q", q, spec.key_heads * spec.key_dim)
        _expect_width("a", a, spec.value_heads)
        out = _like(v, spec.value_heads * spec.value_dim)
        return self._note(
            "gated_delta", out, q, k, v, a, b, spec.key_heads, spec.a_log, spec.dt_bias
        )

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        router: ops.Router,
        experts: Sequence[ops.Expert | None],
        activation: ops.Activation,
    ) -> Tensor:
        hidden = max((expert.gate.outputs for expert in experts if expert), default=0)
        self._expert_scratch_width = max(
            self._expert_scratch_width, 2 * router.top_k * (x.width + hidden)
        )
        spec = native.module.Router(
            router.top_k,
            router.scoring == "softmax",
            router.normalize,
            router.scale,
            router.groups,
            router.top_groups,
        )
        return self._note(
            "experts", _like(x), x, logits, spec, router.bias, [*experts], _activation(activation)
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._note("exchange", _like(x), x, self._collective("all_reduce"))

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        call = partial(self._collective("all_gather"), widths=tuple(widths))
        return self._note("exchange", _like(x, sum(widths)), x, call)

    def send(self, x: Tensor) -> Tensor:
        self._calls.append(("exchange", "to the next stage", (None, x, self._collective("send"))))
        return x

    def receive(self, width: int) -> Tensor:
        return self._note("exchange", _new(width), None, self._collective("receive"))

    def _collective(self, name: str) -> Any:
        return getattr(self._group, name) if self._group else _no_group

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: ops.Attention, causal: bool) -> Tensor:
        _expect_width("q", q, spec.heads * spec.head_dim)
        if spec.window is not None and spec.window < 1:
            raise ValueError(f"attention cannot have a window of {spec.window}")
        window = min(spec.window or 0, 1 << 30)
        shape = native.module.Attention(spec.heads, spec.kv_heads, spec.scale, window, causal)
        return self._note("attention", _like(q), q, k, v, shape)

    def _join_heads(self, a: Tensor, b: Tensor, heads: int) -> Tensor:
        return self._note("join_heads", _like(a, a.width + b.width), a, b, heads)

    def _multiply(self, parts: list[_Part], adaptable: bool = True) -> None:
        if adaptable:
            self.adaptable += [each.matrix for p in parts for each in (p.layer, p.up) if each]
        self._scratch_width = max(self._scratch_width, parts[0].x.width)
        self._near = parts[0].layer.matrix.name
        self._calls.append(("linear", self._near, (parts,)))

    def _note(self, name: str, out: Tensor, *arguments: Any) -> Tensor:
        named = [each.name for each in arguments if isinstance(each, Matrix | Vector)]
        self._near = named[0] if named else self._near
        self._calls.append(
            (name, self._near if named else f"after {self._near}", (out, *arguments))
        )
        return out

    def _to_native(self, value: Any) -> Any:
        convert = self._to_native
        if isinstance(value, Tensor):
            return value.to_native()
        if isinstance(value, Matrix):
            return self._weights.matrix(value)
        if isinstance(value, Vector):
            return self._weights.vector(value)
        if isinstance(value, list):
            return [convert(each) for each in value]
        if isinstance(value, ops.Expert):
            return native.module.ExpertPart(*map(convert, (value.gate, value.up, value.down)))
        if isinstance(value, _Part):
            up = (value.up.matrix, value.up.bias) if value.up else (None, None)
            return native.module.LinearPart(
                *map(convert, (value.x, value.out, value.layer.matrix, value.layer.bias, *up)),
                _activation(value.activation),
                convert(value.residual),
            )
        return value


def _no_group(*_: Any, **__: Any) -> None:
    raise ValueError("this program is one rank's share, and has no group to exchange with")


def _new(width: int, selected: bool = False, merged: int = 1) -> Tensor:
    if width < 1:
        raise ValueError(f"a tensor cannot have a width of {width}")
    return Tensor(Buffer(width, selected, merged), 0, width)


def _like(x: Tensor, width: int | None = None) -> Tensor:
    """A new tensor with the same rows."""
    return _new(x.width if width is None else width, x.buffer.selected, x.buffer.merged)


def _expect_width(name: str, x: Tensor, width: int) -> None:
    if x.width != width:
        raise ValueError(f"{name} has a width of {x.width}, not {width}")


def _activation(name: ops.Activation | None) -> Any:
    return native.module.Activation[name or "none"]


def _transpose(values: Floats, rows: int) -> Floats:
    return np.ascontiguousarray(values.reshape(rows, -1).T).ravel()


def _buffers(values: Sequence[Any]) -> Iterator[Buffer]:
    for value in values:
        if isinstance(value, Tensor):
            yield value.buffer
        elif isinstance(value, _Part):
            yield from _buffers((value.x, value.out, value.residual))
        elif isinstance(value, list):
            yield from _buffers(value)
