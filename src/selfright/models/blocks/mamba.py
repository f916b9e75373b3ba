"""The Mamba-2 block."""

from __future__ import annotations

import copy
import math
import sys
from dataclasses import replace
from typing import NamedTuple

from selfright.models.blocks import Angles, GatheredNorm, Norm, RMSNorm
from selfright.models.blocks.shard import Shard
from selfright.models.settings import Settings
from selfright.models.source import Scope, consecutive, outputs_of, split_outputs, values_of
from selfright.ops import Ops, StateSpace, Tensor
from selfright.ops.matrices import Linear
from selfright.weights.precision import with_role

# JSON has no infinity, so each writer has its own.
_INFINITIES = (math.inf, {"__float__": "Infinity"}, "Infinity", None, 1e308, sys.float_info.max)
_NO_LIMITS = [[0, each] for each in _INFINITIES]


class MambaKeys(NamedTuple):
    """What a family's config calls each setting."""

    heads: str
    groups: str
    state_dim: str
    taps: str
    conv_bias: str
    bias: str
    activation: str


class Mamba:
    rope = None

    def __init__(
        self, scope: Scope, settings: Settings, keys: MambaKeys, head_dim: int, eps: float
    ) -> None:
        settings.only(keys.activation, "silu", "swish")
        # transformers applies limits to a prompt and not to the reply, so they have no one meaning.
        if settings.has("time_step_limit") and settings.values["time_step_limit"] not in _NO_LIMITS:
            raise settings.error("time_step_limit", "Selfright supports only 0 to infinity")
        heads, groups = settings.count(keys.heads), settings.count(keys.groups)
        if heads % groups:
            raise settings.error(keys.groups, f"it must divide the {heads} Mamba heads")
        per_head = ((scope / name).vector(heads) for name in ("A_log", "dt_bias", "D"))
        self.spec = StateSpace(heads, groups, head_dim, settings.size(keys.state_dim), *per_head)

        hidden, bias = settings.size("hidden_size"), settings.flag(keys.bias, False)
        inner, grouped = heads * head_dim, groups * self.spec.state_dim
        convolved = (inner, grouped, grouped)  # x, b and c
        fused = (scope / "in_proj").linear(inner + sum(convolved) + heads, hidden, bias, "values")
        gate, *xbc, dt = split_outputs(fused, inner, *convolved, heads)
        self.inputs = [*xbc, gate, Linear(with_role(dt.matrix, "decay"), dt.bias)]

        self.taps = settings.count(keys.taps, 4, least=2)
        filters = (scope / "conv1d.weight").vector(sum(convolved) * self.taps)
        biased = settings.flag(keys.conv_bias, True)
        biases = (scope / "conv1d.bias").vector(sum(convolved)) if biased else None
        self.convolutions = [
            (values_of(filters, part, self.taps), biases and values_of(biases, part))
            for part in consecutive(*convolved)
        ]
        gains = (scope / "norm.weight").vector(inner)
        self.whole_norm = RMSNorm(gains, eps, inner // groups if groups > 1 else None)
        self.norm: Norm = self.whole_norm
        self.output = (scope / "out_proj").linear(hidden, inner, bias)

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        *xbc, gate, dt = ops.linears(x, self.inputs)
        x, b, c = (ops.causal_conv(v, *by) for v, by in zip(xbc, self.convolutions, strict=True))
        y = ops.gate(ops.state_space(x, b, c, dt, self.spec), gate, "silu")
        return ops.linear(self.norm(ops, y), self.output, residual=residual)

    def share(self, shard: Shard) -> Mamba:
        spec = self.spec
        heads = shard.part(spec.heads, "Mamba heads")
        groups = shard.shared_part(spec.groups, "Mamba groups")
        values, grouped = (heads, spec.head_dim), (groups, spec.state_dim)
        cuts = [values, grouped, grouped, values, (heads, 1)]
        part = copy.copy(self)
        part.spec = replace(
            spec,
            heads=len(heads),
            groups=len(groups),
            a_log=values_of(spec.a_log, heads),
            dt_bias=values_of(spec.dt_bias, heads),
            skip=values_of(spec.skip, heads),
        )
        part.inputs = [outputs_of(each, *cut) for each, cut in zip(self.inputs, cuts, strict=True)]
        part.convolutions = [
            (values_of(filters, held, width * self.taps), bias and values_of(bias, held, width))
            for (filters, bias), (held, width) in zip(self.convolutions, cuts[:3], strict=True)
        ]
        norm = self.whole_norm
        if shard.tensor_size > spec.groups:  # each group is normalised as one
            part.norm = GatheredNorm(norm, shard)
        else:
            part.norm = replace(norm, weight=values_of(norm.weight, *values))
        part.output = shard.inputs_of(self.output, *values)
        return part
