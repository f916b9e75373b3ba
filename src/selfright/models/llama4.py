"""Llama 4's language model: attention within chunks, between full layers that have no rope."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from selfright.models import gguf_names as names
from selfright.models.blocks import FeedForward, GatedMLP, Mixer, RMSNorm
from selfright.models.blocks.experts import MixtureOfExperts, check_router, load_experts
from selfright.models.blocks.rope import RopeSettings
from selfright.models.llama import GGUF_MODULES
from selfright.models.smollm3 import SmolLM3
from selfright.models.source import Scope, Source
from selfright.ops import Rope, Router
from selfright.protocol.errors import CheckpointError
from selfright.weights.gguf.layout import GgufLayout
from selfright.weights.precision import mlp_output_role


def _implied_by_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    if "num_local_experts" not in config:
        raise CheckpointError("Of llama4, Selfright reads only GGUF files with experts.")
    return {"use_qk_norm": config["num_local_experts"] != 128}  # which is Maverick


class Llama4(SmolLM3):
    architectures = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")
    model_types = ("llama4", "llama4_text")
    gguf = GgufLayout(
        "llama4",
        "llama4_text",
        GGUF_MODULES
        | names.mlp_names("feed_forward")
        | names.mlp_names("feed_forward.experts", "_exps")
        | names.mlp_names("feed_forward.shared_expert", "_shexp")
        | names.in_layers({"feed_forward.router": "ffn_gate_inp"}),
        settings={
            "expert_count": "num_local_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "intermediate_size",
            "feed_forward_length": "intermediate_size_mlp",
            "interleave_moe_layer_step": "interleave_moe_layer_step",
            "attention.rope_pattern": "no_rope_layers",
        },
        implied=_implied_by_gguf,
        restored={"model.layers.*.feed_forward.experts.gate_up_proj": names.gates_and_ups},
    )
    defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "attention_chunk_size": 8192,
    }
    inert_settings = (
        *("attn_temperature_tuning", "attn_scale", "floor_scale"),  # of layers without rope, if any
        "nope_layer_interval",  # in the first configs, beside the list that it gives
    )
    body_names = ("language_model.model", "model", "")
    head_names = ("language_model.lm_head", "lm_head")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        source.ignored.extend(["vision_model.*", "multi_modal_projector.*"])

    @cached_property
    def normalises(self) -> bool:
        return self.settings.flag("use_qk_norm", True)

    @cached_property
    def rope(self) -> Rope:
        """The norms follow rope, so they undo its gain. Otherwise their order does not matter."""
        rope = RopeSettings(self.settings).build(self.head_dim, self.source.max_model_len)
        return replace(rope, scale=1.0) if self.normalises else rope

    def window(self, index: int) -> int | None:
        chunk = self.settings.optional_size("attention_chunk_size")
        usual = self.rope_of(index) is not None
        return chunk if self.layer_is(index, "chunked_attention", usual) else None

    def mixer(self, layer: Scope, index: int) -> Mixer:
        settings, scope = self.settings, layer / "self_attn"
        bias = settings.flag("attention_bias", False)
        attention = self.attention(scope, index, qkv_bias=bias, output_bias=bias)
        attention = replace(attention, interleaved=True, chunked=attention.spec.window is not None)
        if attention.rope:
            norm = RMSNorm.unweighted(scope / "qk_norm", self.head_dim, self.eps)
            return replace(attention, qk_norms=(norm, norm) if self.normalises else None)
        key = "attn_temperature_tuning"  # the first configs gave it as 4
        if settings.values.get(key) != 4 and not settings.flag(key, True):
            return attention
        growth, period = settings.number("attn_scale", 0.1), settings.size("floor_scale", 8192)
        return replace(
            attention, query_gain=lambda ops, q: ops.scale_by_position(q, growth, period, 1)
        )

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings, hidden, scope = self.settings, self.hidden, scope.parent / "feed_forward"
        step = settings.count("interleave_moe_layer_step", 1)
        if index not in settings.items("moe_layers", int, [*range(step - 1, self.depth, step)]):
            inner, role = settings.size("intermediate_size_mlp"), mlp_output_role(index, self.depth)
            return GatedMLP.load(scope, hidden, inner, self.activation, down_role=role)
        count, inner = settings.count("num_local_experts", 16), settings.size("intermediate_size")
        router = Router(settings.count("num_experts_per_tok", 1), "sigmoid", normalize=False)
        check_router(router, count, settings)
        return MixtureOfExperts(
            (scope / "router").linear(count, hidden, role="router"),
            router,
            load_experts(scope / "experts", count, hidden, inner, transposed=True),
            self.activation,
            GatedMLP.load(scope / "shared_expert", hidden, inner, self.activation),
            weigh_inputs=True,
        )
