"""Gemma 3's language model: local and global layers, with a norm on both sides of each half."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from selfright.models.blocks import Angles, Layer, Norm, RMSNorm
from selfright.models.llama import Llama
from selfright.models.rope import RopeSettings
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.ops import Attention, Ops, Rope, Tensor


@dataclass(frozen=True)
class _SandwichLayer(Layer):
    after_mixer: Norm
    after_mlp: Norm

    def mix(self, ops: Ops, x: Tensor, angles: Angles) -> Tensor:
        mixed = self.mixer(ops, self.mixer_norm(ops, x), angles, None)
        return ops.add(x, self.after_mixer(ops, mixed))

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add(x, self.after_mlp(ops, self.mlp(ops, self.mlp_norm(ops, x), None)))


class Gemma3(Llama):
    defaults: ClassVar = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    body_names = ("model", "language_model.model", "model.language_model", "")
    head_names = ("lm_head", "language_model.lm_head")
    activation_key = "hidden_activation"
    has_qk_norms = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("attn_logit_softcapping")
        self.settings.only("final_logit_softcapping")
        self.settings.only("use_bidirectional_attention", False)
        source.ignored.extend(["*vision_tower.*", "*multi_modal_projector.*"])

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        """Unlike others with linear scaling, it states its length already stretched."""
        return settings.size("max_position_embeddings")

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding, self.hidden**0.5)

    def layer(self, scope: Scope, index: int) -> Layer:
        return _SandwichLayer(
            self.norm(scope / "input_layernorm", self.hidden),
            self.mixer(scope, index),
            self.norm(scope / "pre_feedforward_layernorm", self.hidden),
            self.mlp(scope / "mlp", index),
            self.norm(scope / "post_attention_layernorm", self.hidden),
            self.norm(scope / "post_feedforward_layernorm", self.hidden),
        )

    def norm(self, scope: Scope, size: int) -> RMSNorm:
        return super().norm(scope, size).zero_centred()

    def attention_spec(self, index: int) -> Attention:
        scale = self.settings.number("query_pre_attn_scalar") ** -0.5
        return replace(super().attention_spec(index), scale=scale)

    def window(self, index: int) -> int | None:
        period = self.settings.count("sliding_window_pattern", 6)
        slides = self.layer_is(index, "sliding_attention", default=(index + 1) % period > 0)
        return self.settings.size("sliding_window") if slides else None

    def rope_of(self, index: int) -> Rope:
        return self.rope if self.window(index) is None else self.local_rope

    @cached_property
    def local_rope(self) -> Rope:
        parameters = self.settings.section("rope_parameters").section("sliding_attention")
        theta = self.settings.number("rope_local_base_freq", 10000.0)
        settings = RopeSettings(self.settings, parameters.with_defaults({"rope_theta": theta}))
        return settings.build(self.head_dim, self.source.max_model_len)
