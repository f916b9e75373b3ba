"""Phi-3: Llama with fused projections, and a sliding window or long-rope."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import FeedForward, GatedMLP, Mixer, SelfAttention, split_qkv
from selfright.models.llama import Llama
from selfright.models.source import Scope, split_outputs


class Phi3(Llama):
    defaults: ClassVar = {"rms_norm_eps": 1e-5}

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
        down = (scope / "down_proj").linear(self.hidden, inner, min_bits=self.down_bits(index))
        return GatedMLP(gate, up, down, self.activation)
