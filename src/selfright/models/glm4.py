"""GLM-4 to GLM-4.7, dense and mixture-of-experts. Rope turns half of each head."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from selfright.models.blocks import FeedForward, Layer, Mixer, SandwichLayer
from selfright.models.blocks.experts import grouped_mixture
from selfright.models.llama import Llama
from selfright.models.phi3 import Phi3
from selfright.models.source import Scope, Source


class Glm(Phi3):
    """Its MLP is fused as Phi-3's is."""

    architectures = ("GlmForCausalLM",)
    model_types = ("glm",)
    defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-07,
    }

    def window(self, index: int) -> int | None:
        return None

    def mixer(self, layer: Scope, index: int) -> Mixer:
        bias = self.settings.flag("attention_bias", True)
        attention = self.attention(layer / "self_attn", index, qkv_bias=bias, output_bias=False)
        return replace(attention, interleaved=True)


class Glm4(Glm):
    architectures = ("Glm4ForCausalLM",)
    model_types = ("glm4",)

    def layer(self, scope: Scope, index: int) -> Layer:
        return SandwichLayer(
            **vars(super().layer(scope, index)),
            after_mixer=self.norm(scope / "post_self_attn_layernorm", self.hidden),
            after_mlp=self.norm(scope / "post_mlp_layernorm", self.hidden),
        )


class Glm4Moe(Llama):
    architectures = ("Glm4MoeForCausalLM",)
    model_types = ("glm4_moe",)
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "n_shared_experts": 1,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
    }

    def __init__(self, source: Source) -> None:
        self.has_qk_norms = self.settings_of(source.checkpoint.config).flag("use_qk_norm", False)
        super().__init__(source)
        self.load_drafting_layers()

    def mixer(self, layer: Scope, index: int) -> Mixer:
        bias = self.settings.flag("attention_bias", False)
        return self.attention(layer / "self_attn", index, qkv_bias=bias, output_bias=False)

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        if index < settings.count("first_k_dense_replace", 1, least=0):
            return super().mlp(scope, index)
        scale = settings.number("routed_scaling_factor", 1.0)
        return grouped_mixture(scope, settings, scale, self.activation)
