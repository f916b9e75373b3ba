"""Ministral 3, and the language model of Mistral 3: queries grow as a sequence gets longer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from selfright.models.blocks import Mixer
from selfright.models.blocks.rope import RopeSettings
from selfright.models.llama import LLAMA_GGUF
from selfright.models.mistral import Mistral
from selfright.models.settings import Settings, text_settings
from selfright.models.source import Scope, Source
from selfright.models.vision.pixtral import PixtralTower
from selfright.ops import Rope

_GROWTH = "llama_4_scaling_beta"


def _implied_by_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    if "_gain" not in config:
        return {}
    return {
        "rope_scaling": config["rope_scaling"] | {"mscale": 1, "mscale_all_dim": config["_gain"]}
    }


class Ministral3(Mistral):
    architectures = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    model_types = ("ministral3", "mistral3")
    gguf = replace(
        LLAMA_GGUF,
        architecture="mistral3",
        model_type="ministral3",
        settings={"rope.scaling.yarn_log_multiplier": "_gain"},
        implied=_implied_by_gguf,
    )
    defaults: ClassVar = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    body_names = ("language_model.model", "model", "model.language_model", "language_model", "")
    head_names = ("language_model.lm_head", "lm_head")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.vision = PixtralTower.load(source, self.hidden)

    @classmethod
    def settings_of(cls, config: Mapping[str, Any]) -> Settings:
        """Mistral 3 wraps either this language model or a plain Mistral."""
        stated = text_settings(config, {})
        if "text_config" not in config:
            return stated.with_defaults(cls.defaults)
        known = {"mistral": Mistral.defaults, "ministral3": cls.defaults}
        return stated.with_defaults(known[stated.choice("model_type", known, "mistral")])

    @cached_property
    def rope(self) -> Rope:
        also_read = (_GROWTH, "max_position_embeddings")  # the second repeats the model's own
        return RopeSettings(self.settings).build(
            self.head_dim, self.source.max_model_len, also_read
        )

    def mixer(self, layer: Scope, index: int) -> Mixer:
        self.settings.only("attention_bias", False)
        attention = self.attention(layer / "self_attn", index, qkv_bias=False, output_bias=False)
        rope = RopeSettings(self.settings)
        if not rope.parameters.values.get(_GROWTH):
            return attention
        growth, period = rope.parameters.number(_GROWTH), rope.original_length
        if self.source.max_model_len <= period:  # no position is late enough to grow
            return attention
        return replace(
            attention, query_gain=lambda ops, q: ops.scale_by_position(q, growth, period)
        )
