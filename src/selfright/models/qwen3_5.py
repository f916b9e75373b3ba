"""Qwen3.5 to 3.8, dense and mixture-of-experts: gated DeltaNet between gated attention layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from selfright.models.blocks import (
    FeedForward,
    GatedMLP,
    Mixer,
    RMSNorm,
    SelfAttention,
    load_qkv,
)
from selfright.models.blocks.delta_net import GatedDeltaNet
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.blocks.shard import Shard
from selfright.models.draft_head import HeadNames
from selfright.models.llama import Llama
from selfright.models.qwen3_5_gguf import QWEN3_5, QWEN3_5_MOE
from selfright.models.source import Scope, Source, split_heads
from selfright.models.vision.qwen import three_axis_rope
from selfright.models.vision.qwen3 import Qwen3_5Tower
from selfright.ops import Ops, Rope, Router, Tensor
from selfright.ops.matrices import Linear

_HEAD_NAMES = HeadNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")


class Qwen3_5(Llama):
    architectures: ClassVar[Sequence[str]] = (
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
    )
    model_types: ClassVar[Sequence[str]] = ("qwen3_5", "qwen3_5_text")
    gguf = QWEN3_5
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}
    body_names = ("model.language_model", "model", "language_model", "")
    has_qk_norms = True
    delta_net = GatedDeltaNet

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("attn_output_gate", True)
        source.ignored.append("mtp.*")
        self.load_draft_head(source.root / "mtp", _HEAD_NAMES)
        self.vision = Qwen3_5Tower.load(source, self.hidden)

    def norm(self, scope: Scope, size: int) -> RMSNorm:
        return super().norm(scope, size).zero_centred()

    @cached_property
    def rope(self) -> Rope:
        context = self.source.max_model_len
        return three_axis_rope(self.settings, self.head_dim, context, [11, 11, 10], True)

    def mixer(self, layer: Scope, index: int) -> Mixer:
        period = self.settings.count("full_attention_interval", 4)
        if self.layer_is(index, "linear_attention", default=(index + 1) % period > 0):
            return self.delta_net(layer / "linear_attn", self.settings, self.hidden, self.eps)
        return self.gated_attention(layer / "self_attn", index)

    def draft_mixer(self, layer: Scope) -> Mixer:
        return self.gated_attention(layer / "self_attn", 0)

    def gated_attention(self, scope: Scope, index: int) -> SelfAttention:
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
    architectures: ClassVar[Sequence[str]] = (
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    )
    model_types: ClassVar[Sequence[str]] = ("qwen3_5_moe", "qwen3_5_moe_text")
    gguf = QWEN3_5_MOE

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        self.settings.only("mlp_only_layers", [])
        self.settings.only("norm_topk_prob", True)
        return self.mixture(scope, normalize=True)

    def mixture(self, scope: Scope, normalize: bool) -> MixtureOfExperts:
        settings = self.settings
        inner = settings.size("shared_expert_intermediate_size")
        shared = _SharedExpert(
            GatedMLP.load(scope / "shared_expert", self.hidden, inner, self.activation),
            (scope / "shared_expert_gate").linear(1, self.hidden, role="router"),
        )
        count = settings.count("num_experts")
        router = Router(settings.count("num_experts_per_tok"), normalize=normalize)
        return MixtureOfExperts.load(scope, settings, count, router, self.activation, shared)
