"""Phi-3: Llama with fused projections, and a sliding window or long-rope."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import FeedForward, GatedMLP, Mixer, SelfAttention, split_qkv
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.source import Scope, split_outputs
from selfright.weights.gguf.layout import GgufLayout
from selfright.weights.precision import mlp_output_role


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)
    model_types = ("phi3",)
    gguf = GgufLayout(
        "phi3",
        "phi3",
        GGUF_MODULES
        | {
            "model.layers.*.self_attn.qkv_proj": "blk.*.attn_qkv",
            "model.layers.*.mlp.gate_up_proj": "blk.*.ffn_up",
        },
    )
    defaults: ClassVar = {"rms_norm_eps": 1e-5}
    inert_settings = ("full_attn_mod", "interpolate_factor")  # Phi-4-mini's own code ignores them

    def window(self, index: int) -> int | None:
        return self.settings.optional_size("sliding_window")

    def mixer(self, layer: Scope, index: int) -> Mixer:
        scope = layer / "self_attn"
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return SelfAttention(
            self.attention_spec(index),
            split_qkv((scope / "qkv_proj").linear(queries + 2 * keys, self.hidden), queries, keys),
            (scope / "o_proj").linear(self.hidden, queries),
            self.rope,
        )

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        inner = self.settings.size("intermediate_size")
        fused = (scope / "gate_up_proj").linear(2 * inner, self.hidden)
        gate, up = split_outputs(fused, inner, inner)
        down = (scope / "down_proj").linear(
            self.hidden, inner, role=mlp_output_role(index, self.depth)
        )
        return GatedMLP(gate, up, down, self.activation)
