"""LFM3: LFM2 with windows, a gate for each attention head, and norms of each half's result."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from selfright.models.blocks import Layer, Mixer, SandwichLayer
from selfright.models.lfm2 import Lfm2
from selfright.models.lfm2_gguf import LFM3
from selfright.models.source import Scope


class Lfm3(Lfm2):
    architectures = ("Lfm3ForCausalLM",)
    model_types = ("lfm3",)
    gguf = LFM3
    defaults: ClassVar = {
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "conv_L_cache": 7,
        "head_dim": 128,
        "sliding_window": 256,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.5,
                "rope_theta": 1e6,
            }
        },
    }
    has_qk_norms = True

    def layer(self, scope: Scope, index: int) -> Layer:
        layer = super().layer(scope, index)
        if not self.settings.flag("use_sandwich_norm", True):
            return layer
        return SandwichLayer(
            **vars(layer),
            after_mixer=self.norm(scope / "post_operator_norm", self.hidden),
            after_mlp=self.norm(scope / "post_ffn_norm", self.hidden),
        )

    def mixer(self, layer: Scope, index: int) -> Mixer:
        if self._kind(index) == "conv":
            return self.convolution(layer / "conv")
        scope, bias = layer / "self_attn", self.settings.flag("attention_bias", False)
        attention = self.attention(scope, index, qkv_bias=bias, output_bias=bias)
        if not self.settings.flag("use_attention_gate", True):
            return attention
        gate = scope.find("gate_proj", "g_proj", holding="weight")
        return replace(attention, output_gate=gate.linear(self.heads, self.hidden, role="router"))

    def _kind(self, index: int) -> str:
        kinds = self.settings.items("layer_types", str)
        known = ("conv", "sliding_attention", "full_attention")
        if len(kinds) < self.depth or kinds[index] not in known:
            problem = f"each of the {self.depth} layers must be {' or '.join(known)}"
            raise self.settings.error("layer_types", problem)
        return str(kinds[index])

    def window(self, index: int) -> int | None:
        slides = self._kind(index) == "sliding_attention"
        return self.settings.size("sliding_window") if slides else None

    def window_theta(self) -> float:
        return 1e4

    def mlp_width(self) -> int:
        return self.settings.size("intermediate_size")
