"""Muse Glimmer's language model: Gemma's layers, gated attention, and no rope in full layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from selfright.models.blocks import Layer, Mixer, Norm, RMSNorm
from selfright.models.blocks.rope import RopeSettings
from selfright.models.gguf_names import SANDWICH_NORMS, WINDOW_SETTINGS, in_layers, layer_types
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.source import Scope, Source
from selfright.ops import Attention, Ops, Rope, Tensor
from selfright.protocol.errors import ConfigError
from selfright.weights.gguf.layout import GgufLayout

_GGUF_MODULES = GGUF_MODULES | SANDWICH_NORMS | in_layers({"self_attn.gate_proj": "attn_gate"})


def _implied_by_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    """The queries' factor is stored as a norm's weights, which are zeros before a download."""
    factor = float(config["_tensors"]["blk.0.attn_q_norm.weight"].matrix().decode()[0, 0])
    return {
        "layer_types": layer_types(config["_slides"], "sliding_attention"),
        "layer_rope_theta": [slides * config["rope_theta"] for slides in config["_slides"]],
        "qk_scale_factor": factor or None,
    }


class MuseGlimmer(Llama):
    architectures = ("MuseGlimmerForConditionalGeneration",)
    model_types = ("muse_glimmer", "muse_glimmer_text")
    gguf = GgufLayout(
        "muse-glimmer",
        "muse_glimmer_text",
        _GGUF_MODULES,
        settings={
            "final_logit_softcapping": "final_logit_softcapping",
            "logit_scale": "output_multiplier",
            **WINDOW_SETTINGS,
        },
        implied=_implied_by_gguf,
        interleaved=("q_proj", "k_proj"),
        norm_offset=1.0,
        offset_norms="layernorm",
        spare=("blk.*.attn_[qk]_norm.weight",),
    )
    defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
    }
    body_names = ("model.language_model", "language_model", "model", "")
    activation_key = "hidden_activation"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if source.config.enable_prompt_embeds:  # which would be normalised, as a token's are
            raise ConfigError("Muse Glimmer does not support --enable-prompt-embeds.")
        self.cap_logits()
        source.ignored.extend(f"*vision_{part}.*" for part in ("tower", "adapter", "projection"))
        self.embedding_norm = RMSNorm.unweighted(self.body / "embed_tokens", self.hidden, self.eps)
        self.final_norm = super().norm(self.body / "norm", self.hidden)  # not stored less one
        multiplier = self.settings.number("output_multiplier", 26**-0.5)
        if source.pooling is None or source.pooling.score_tokens:
            self.final_norm = self.final_norm.times(multiplier)

    def embed(self, ops: Ops) -> Tensor:
        return self.embedding_norm(ops, super().embed(ops))

    def layer(self, scope: Scope, index: int) -> Layer:
        return self.sandwich_layer(scope, index)

    def norm(self, scope: Scope, size: int) -> RMSNorm:
        norm = super().norm(scope, size).zero_centred()
        follows = scope.name.rpartition(".")[2].startswith("post_")
        return replace(norm, eps=self.settings.number("post_norm_eps", 1e-8)) if follows else norm

    def mixer(self, layer: Scope, index: int) -> Mixer:
        scope, bias = layer / "self_attn", self.settings.flag("attention_bias", False)
        gate = (scope / "gate_proj").linear(self.heads * self.head_dim, self.hidden)
        return replace(self.attention(scope, index, bias, bias), output_gate=gate)

    def qk_norms(self, scope: Scope) -> tuple[Norm, Norm]:
        norm = RMSNorm.unweighted(scope / "qk_norm", self.head_dim, self.eps)
        return norm, norm

    def attention_spec(self, index: int) -> Attention:
        spec = super().attention_spec(index)
        return replace(spec, scale=spec.scale * self.settings.number("qk_scale_factor", 3.87))

    def is_usually_local(self, index: int) -> bool:
        return (self.depth - 1 - index) % 4 > 0

    def window(self, index: int) -> int | None:
        slides = self.layer_is(index, "sliding_attention", self.is_usually_local(index))
        return self.settings.size("sliding_window") if slides else None

    def rope_of(self, index: int) -> Rope | None:
        theta = RopeSettings(self.settings).theta
        usual = [theta * self.is_usually_local(layer) for layer in range(self.depth)]
        thetas = self.settings.items("layer_rope_theta", float, usual)
        if len(thetas) < self.depth or thetas[index] not in (0, theta):
            problem = f"each of the {self.depth} layers must have 0 or the rope's own {theta:g}"
            raise self.settings.error("layer_rope_theta", problem)
        return self.rope if thetas[index] else None
