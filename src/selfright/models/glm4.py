"""GLM-4 to GLM-4.7, dense and mixture-of-experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from selfright.models import gguf_names as names
from selfright.models.blocks import FeedForward, Layer, Mixer, SandwichLayer
from selfright.models.blocks.experts import grouped_mixture
from selfright.models.deepseek_v3 import DeepseekV3
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.phi3 import Phi3
from selfright.models.source import Scope, Source
from selfright.protocol.errors import CheckpointError
from selfright.weights.gguf.layout import GgufLayout

_GGUF_SANDWICH = {
    "mlp.gate_up_proj": "ffn_up",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
}


def _attention_in_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "attention_bias": "blk.0.attn_q.bias" in config["_tensors"],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
    }


def _dense_in_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    if "mrope_section" in (config["rope_scaling"] or ()):  # its heads are in another order
        raise CheckpointError("GGUF files of GLM-4V are not supported. Use one of GLM-4.")
    return _attention_in_gguf(config)


def _experts_in_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **_attention_in_gguf(config),
        **names.grouped_defaults(config),
        "first_k_dense_replace": config.get("first_k_dense_replace", 0),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in config["_tensors"],
    }


class Glm(Phi3):
    """Rope turns half of each head, and the MLP is fused as Phi-3's is."""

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
    gguf = GgufLayout(
        "glm4",
        "glm4",
        GGUF_MODULES | names.in_layers(_GGUF_SANDWICH),
        implied=_dense_in_gguf,
    )

    def layer(self, scope: Scope, index: int) -> Layer:
        return SandwichLayer(
            **vars(super().layer(scope, index)),
            after_mixer=self.norm(scope / "post_self_attn_layernorm", self.hidden),
            after_mlp=self.norm(scope / "post_mlp_layernorm", self.hidden),
        )


class Glm4Moe(Llama):
    architectures = ("Glm4MoeForCausalLM",)
    model_types = ("glm4_moe",)
    gguf = GgufLayout(
        "glm4moe",
        "glm4_moe",
        GGUF_MODULES | names.POST_ATTENTION_NORM | names.GROUPED_MODULES,
        names.GROUPED_SETTINGS | {"leading_dense_block_count": "first_k_dense_replace"},
        _experts_in_gguf,
    )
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


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    architectures = ("Glm4MoeLiteForCausalLM",)
    model_types = ("glm4_moe_lite",)
    defaults: ClassVar = {"first_k_dense_replace": 1, "n_shared_experts": 1, "rms_norm_eps": 1e-5}
