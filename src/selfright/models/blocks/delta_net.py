"""The gated DeltaNet block."""

from __future__ import annotations

import copy
from dataclasses import replace

from selfright.models.blocks import Angles, RMSNorm
from selfright.models.blocks.shard import Shard
from selfright.models.settings import Settings
from selfright.models.source import Scope, consecutive, outputs_of, split_outputs, values_of
from selfright.ops import Activation, DeltaRule, Ops, Tensor
from selfright.ops.matrices import Linear

_GATES: dict[str, Activation] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


class GatedDeltaNet:
    rope = None

    def __init__(self, scope: Scope, settings: Settings, hidden: int, eps: float) -> None:
        settings.only("hidden_act", "silu", "swish")
        heads = settings.count("linear_num_value_heads")
        self.rule = rule = DeltaRule(
            key_heads=settings.count("linear_num_key_heads"),
            value_heads=heads,
            key_dim=settings.size("linear_key_head_dim"),
            value_dim=settings.size("linear_value_head_dim"),
            a_log=(scope / "A_log").vector(heads),
            dt_bias=(scope / "dt_bias").vector(heads),
        )
        if heads % rule.key_heads:
            raise settings.error("linear_num_key_heads", f"it must divide the {heads} value heads")
        keys, values = rule.key_heads * rule.key_dim, heads * rule.value_dim
        self.inputs = self.load_inputs(scope, hidden, keys, values)
        self.taps = settings.count("linear_conv_kernel_dim")
        filters = (scope / "conv1d.weight").vector((2 * keys + values) * self.taps)
        self.filters = [
            values_of(filters, part, self.taps) for part in consecutive(keys, keys, values)
        ]
        self.norm = RMSNorm((scope / "norm.weight").vector(rule.value_dim), eps)
        self.activation = _GATES[settings.choice("output_gate_type", _GATES, "silu")]
        self.output = (scope / "out_proj").linear(hidden, values)

    def load_inputs(self, scope: Scope, hidden: int, keys: int, values: int) -> list[Linear]:
        """The projections to q, k, v, the output's gate, a and b."""
        qkv = (scope / "in_proj_qkv").linear(2 * keys + values, hidden, role="values")
        return [
            *split_outputs(qkv, keys, keys, values),
            (scope / "in_proj_z").linear(values, hidden),
            (scope / "in_proj_a").linear(self.rule.value_heads, hidden, role="decay"),
            (scope / "in_proj_b").linear(self.rule.value_heads, hidden, role="decay"),
        ]

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        *qkv, gate, a, b = ops.linears(x, self.inputs)
        q, k, v = map(ops.causal_conv, qkv, self.filters)
        mixed = self.norm(ops, ops.gated_delta(q, k, v, a, b, self.rule))
        return ops.linear(ops.gate(mixed, gate, self.activation), self.output, residual=residual)

    def share(self, shard: Shard) -> GatedDeltaNet:
        rule = self.rule
        heads = shard.part(rule.value_heads, "DeltaNet value heads")
        key_heads = shard.shared_part(rule.key_heads, "DeltaNet key heads")
        keys, values, gates = (key_heads, rule.key_dim), (heads, rule.value_dim), (heads, 1)
        cuts = [keys, keys, values, values, gates, gates]
        part = copy.copy(self)
        part.rule = replace(
            rule,
            key_heads=len(key_heads),
            value_heads=len(heads),
            a_log=values_of(rule.a_log, heads),
            dt_bias=values_of(rule.dt_bias, heads),
        )
        part.inputs = [outputs_of(each, *cut) for each, cut in zip(self.inputs, cuts, strict=True)]
        part.filters = [
            values_of(filters, held, width * self.taps)
            for filters, (held, width) in zip(self.filters, cuts[:3], strict=True)
        ]
        part.output = shard.inputs_of(self.output, *values)
        return part
