"""Qwen3.5, dense and mixture-of-experts: gated DeltaNet layers between gated attention layers."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from selfright.models.blocks import (
    Angles,
    FeedForward,
    GatedMLP,
    Mixer,
    RMSNorm,
    SelfAttention,
    load_qkv,
)
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.blocks.rope import RopeSettings
from selfright.models.blocks.shard import Shard
from selfright.models.llama import Llama
from selfright.models.qwen3_5_vision import Qwen3_5Vision
from selfright.models.settings import Settings
from selfright.models.source import (
    Scope,
    Source,
    consecutive,
    outputs_of,
    split_heads,
    split_outputs,
    values_of,
)
from selfright.ops import DeltaRule, Ops, Rope, Router, Tensor
from selfright.ops.matrices import Linear
from selfright.protocol.errors import CheckpointError


class _GatedDeltaNet:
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
        qkv = (scope / "in_proj_qkv").linear(2 * keys + values, hidden, role="values")
        self.inputs = [
            *split_outputs(qkv, keys, keys, values),
            (scope / "in_proj_z").linear(values, hidden),
            (scope / "in_proj_a").linear(heads, hidden, role="decay"),
            (scope / "in_proj_b").linear(heads, hidden, role="decay"),
        ]
        self.taps = settings.count("linear_conv_kernel_dim")
        filters = (scope / "conv1d.weight").vector(qkv.matrix.outputs * self.taps)
        self.filters = [
            values_of(filters, part, self.taps) for part in consecutive(keys, keys, values)
        ]
        self.norm = RMSNorm((scope / "norm.weight").vector(rule.value_dim), eps)
        self.output = (scope / "out_proj").linear(hidden, values)

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        *qkv, gate, a, b = ops.linears(x, self.inputs)
        q, k, v = map(ops.causal_conv, qkv, self.filters)
        mixed = self.norm(ops, ops.gated_delta(q, k, v, a, b, self.rule))
        return ops.linear(ops.gate(mixed, gate, "silu"), self.output, residual=residual)

    def share(self, shard: Shard) -> _GatedDeltaNet:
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


class Qwen3_5(Llama):
    architectures = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    model_types = ("qwen3_5", "qwen3_5_text")
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}
    body_names = ("model.language_model", "model", "language_model", "")
    has_qk_norms = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("attn_output_gate", True)
        source.ignored.append("mtp.*")  # predicts further tokens, for drafting
        text_only = source.config.language_model_only or source.pooling
        if text_only or not source.checkpoint.config.get("vision_config"):
            source.ignored.extend(["model.visual.*", "visual.*"])
            return
        try:
            self.vision = Qwen3_5Vision(source, self.hidden)
        except CheckpointError as error:
            advice = "To serve text without the vision tower, add --language-model-only."
            raise CheckpointError(f"{error} {advice}") from None

    def norm(self, scope: Scope, size: int) -> RMSNorm:
        return super().norm(scope, size).zero_centred()

    @cached_property
    def rope(self) -> Rope:
        """Frequencies take turns among an image token's three positions: time, row and column."""
        settings = RopeSettings(self.settings)
        settings.parameters.only("mrope_interleaved", True)
        shares = settings.parameters.items("mrope_section", int, [11, 11, 10])
        if len(shares) != 3 or min(shares) < 0:
            raise settings.parameters.error("mrope_section", "it must hold three counts")
        rope = settings.build(self.head_dim, self.source.max_model_len)
        axes = np.zeros(len(rope.frequencies), np.int32)
        for axis in (1, 2):
            axes[axis : 3 * shares[axis] : 3] = axis
        return replace(rope, axes=axes)

    def mixer(self, layer: Scope, index: int) -> Mixer:
        period = self.settings.count("full_attention_interval", 4)
        if self.layer_is(index, "linear_attention", default=(index + 1) % period > 0):
            return _GatedDeltaNet(layer / "linear_attn", self.settings, self.hidden, self.eps)
        scope = layer / "self_attn"
        bias = self.settings.flag("attention_bias", False)
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        gated_q, k, v = load_qkv(scope, self.hidden, 2 * queries, keys, bias)
        q, gate = split_heads(gated_q, self.head_dim, self.head_dim)
        output = (scope / "o_proj").linear(self.hidden, queries, bias)
        spec = self.attention_spec(index)
        return SelfAttention(spec, [q, k, v], output, self.rope, self.qk_norms(scope), gate)


@dataclass(frozen=True)
class _SharedExpert:
    mlp: GatedMLP
    gate: Linear  # one output, which weighs the whole result

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        y = ops.gate(self.mlp(ops, x, None), ops.linear(x, self.gate), "sigmoid")
        return y if residual is None else ops.add(y, residual)

    def share(self, shard: Shard) -> _SharedExpert:
        return replace(self, mlp=self.mlp.share(shard))


class Qwen3_5Moe(Qwen3_5):
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        settings.only("mlp_only_layers", [])
        settings.only("norm_topk_prob", True)
        inner = settings.size("shared_expert_intermediate_size")
        shared = _SharedExpert(
            GatedMLP.load(scope / "shared_expert", self.hidden, inner, self.activation),
            (scope / "shared_expert_gate").linear(1, self.hidden, role="router"),
        )
        count, router = settings.count("num_experts"), Router(settings.count("num_experts_per_tok"))
        return MixtureOfExperts.load(scope, settings, count, router, self.activation, shared)
