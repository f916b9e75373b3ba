"""LFM2 and LFM2.5, dense and mixture-of-experts: short gated convolutions between attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from selfright.models.blocks import (
    Angles,
    FeedForward,
    GatedMLP,
    Layer,
    Mixer,
    SelfAttention,
    load_qkv,
)
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.blocks.shard import Shard
from selfright.models.lfm2_gguf import LFM2, LFM2_MOE
from selfright.models.llama import Llama
from selfright.models.source import Scope, Source, outputs_of, split_outputs, values_of
from selfright.ops import Ops, Router, Tensor
from selfright.ops.matrices import Linear, Vector
from selfright.weights.precision import mlp_output_role


@dataclass(frozen=True)
class _ShortConvolution:
    inputs: Sequence[Linear]  # the gate before, the gate after, and what is convolved
    filters: Vector
    bias: Vector | None
    output: Linear
    rope = None

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        before, after, x = ops.linears(x, self.inputs)
        mixed = ops.gated_conv(x, before, after, self.filters, self.bias)
        return ops.linear(mixed, self.output, residual=residual)

    def share(self, shard: Shard) -> _ShortConvolution:
        width = self.output.matrix.inputs
        part = shard.part(width, "channels in a convolution")
        return _ShortConvolution(
            [outputs_of(layer, part) for layer in self.inputs],
            values_of(self.filters, part, self.filters.size // width),
            self.bias and values_of(self.bias, part),
            shard.inputs_of(self.output, part),
        )


class Lfm2(Llama):
    architectures: ClassVar[Sequence[str]] = ("Lfm2ForCausalLM",)
    model_types: ClassVar[Sequence[str]] = ("lfm2",)
    gguf = LFM2
    defaults: ClassVar = {
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    final_norm_name = "embedding_norm"
    eps_key = "norm_eps"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("block_use_swiglu", True)
        self.settings.only("use_pos_enc", True)

    @property
    def _is_tied(self) -> bool:
        return self.settings.flag("tie_embedding", super()._is_tied)

    def layer(self, scope: Scope, index: int) -> Layer:
        return Layer(
            self.norm(scope / "operator_norm", self.hidden),
            self.mixer(scope, index),
            self.norm(scope / "ffn_norm", self.hidden),
            self.mlp(scope / "feed_forward", index),
        )

    def mixer(self, layer: Scope, index: int) -> Mixer:
        attending = self.settings.items("full_attn_idxs", int, [index])
        if self.layer_is(index, "conv", default=index not in attending):
            return self.convolution(layer / "conv")
        scope, size = layer / "self_attn", self.head_dim
        return SelfAttention(
            self.attention_spec(index),
            load_qkv(scope, self.hidden, self.heads * size, self.kv_heads * size, bias=False),
            (scope / "out_proj").linear(self.hidden, self.heads * size),
            self.rope,
            (self.norm(scope / "q_layernorm", size), self.norm(scope / "k_layernorm", size)),
        )

    def convolution(self, scope: Scope) -> _ShortConvolution:
        width, bias = self.hidden, self.settings.flag("conv_bias", False)
        inputs = (scope / "in_proj").linear(3 * width, width, bias, role="values")
        return _ShortConvolution(
            split_outputs(inputs, width, width, width),
            (scope / "conv.weight").vector(width * self.settings.count("conv_L_cache", 3, least=2)),
            (scope / "conv.bias").vector(width) if bias else None,
            (scope / "out_proj").linear(width, width, bias),
        )

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        hidden, inner = self.hidden, self.mlp_width()
        down = (scope / "w2").linear(hidden, inner, role=mlp_output_role(index, self.depth))
        gate, up = ((scope / name).linear(inner, hidden) for name in ("w1", "w3"))
        return GatedMLP(gate, up, down, "silu")

    def mlp_width(self) -> int:
        """The config gives that of a plain MLP with as many weights."""
        settings = self.settings
        width = settings.size("block_ff_dim", settings.optional_size("intermediate_size"))
        multiple, key = settings.size("block_multiple_of", 256), "block_ffn_dim_multiplier"
        multiplier = settings.number(key) if settings.has(key) else None
        if not settings.flag("block_auto_adjust_ff_dim", True):
            return width
        width = 2 * width // 3
        return -(-int(multiplier * width) // multiple) * multiple if multiplier else width


class Lfm2Moe(Lfm2):
    architectures = ("Lfm2MoeForCausalLM",)
    model_types = ("lfm2_moe",)
    gguf = LFM2_MOE

    def mlp_width(self) -> int:
        return self.settings.size("intermediate_size")

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        if index < settings.count("num_dense_layers", 2, least=0):
            return super().mlp(scope, index)
        count, biased = settings.count("num_experts"), settings.flag("use_expert_bias", True)
        router = Router(
            settings.count("num_experts_per_tok"),
            scoring="sigmoid",
            normalize=settings.flag("norm_topk_prob", True),
            scale=settings.number("routed_scaling_factor", 1.0),
            bias=(scope / "expert_bias").vector(count) if biased else None,
        )
        names = ("w1", "w3", "w2")
        return MixtureOfExperts.load(scope, settings, count, router, "silu", names=names)
