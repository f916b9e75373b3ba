"""MiMo-V2-Flash: short windows with sinks between full layers, and values narrower than keys.

Its publisher and transformers have different names for most of its settings. Both are read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from selfright.models.blocks import Angles, FeedForward, Mixer, SelfAttention
from selfright.models.blocks.experts import grouped_mixture
from selfright.models.llama import Llama
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source, constant
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Vector


@dataclass(frozen=True, kw_only=True)
class _ScaledValues(SelfAttention):
    factor: Vector

    def project(self, ops: Ops, x: Tensor, angles: Angles) -> list[Tensor]:
        q, k, v = super().project(ops, x, angles)
        return [q, k, ops.scale(v, self.factor)]


class MiMoV2Flash(Llama):
    architectures = ("MiMoV2FlashForCausalLM",)
    model_types = ("mimo_v2_flash",)
    defaults: ClassVar = {
        "head_dim": 192,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.334,
        "rope_theta": 5e6,
        "attention_value_scale": 0.707,
    }
    inert_settings = ("attention_chunk_size",)  # it repeats the window

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        source.ignored.append("model.mtp.*")  # predicts further tokens, for drafting
        for key, supported in {
            "swa_num_attention_heads": self.heads,
            "swa_num_key_value_heads": 2 * self.kv_heads,
            "swa_head_dim": self.head_dim,
            "swa_v_head_dim": self.settings.size("v_head_dim", 128),
            "add_swa_attention_sink_bias": True,
            "add_full_attention_sink_bias": False,
        }.items():
            self.settings.only(key, supported)

    @classmethod
    def settings_of(cls, config: Mapping[str, Any]) -> Settings:
        settings = super().settings_of(config)
        return settings.with_defaults({"rms_norm_eps": settings.number("layernorm_epsilon", 1e-5)})

    def marks(self, key: str, index: int, default: bool) -> bool:
        """Whether the publisher's list has a 1 for this layer."""
        marks = self.settings.items(key, int, [default] * self.depth)
        if len(marks) < self.depth:
            raise self.settings.error(key, f"the model has {self.depth} layers")
        return bool(marks[index])

    def window(self, index: int) -> int | None:
        usual = self.marks("hybrid_layer_pattern", index, index > 0 and (index + 1) % 6 > 0)
        earlier = self.settings.optional_size("sliding_window_size")  # without the token itself
        size = earlier + 1 if earlier else self.settings.size("sliding_window", 129)
        return size if self.layer_is(index, "sliding_attention", usual) else None

    def window_theta(self) -> float:
        return self.settings.number("swa_rope_theta", 1e4)

    def mixer(self, layer: Scope, index: int) -> Mixer:
        scope, hidden, spec = layer / "self_attn", self.hidden, self.attention_spec(index)
        bias, width = (
            self.settings.flag("attention_bias", False),
            self.settings.size("v_head_dim", 128),
        )
        sinks = None
        if spec.window:
            spec = replace(spec, kv_heads=2 * spec.kv_heads)
            if self.heads % spec.kv_heads:
                problem = f"twice as many must divide the {self.heads} heads"
                raise self.settings.error("num_key_value_heads", problem)
            name = "sinks" if (scope / "sinks").exists() else "attention_sink_bias"
            sinks = (scope / name).vector(self.heads)
        return _ScaledValues(
            spec,
            [
                (scope / "q_proj").linear(spec.heads * spec.head_dim, hidden, bias),
                (scope / "k_proj").linear(spec.kv_heads * spec.head_dim, hidden, bias),
                (scope / "v_proj").linear(spec.kv_heads * width, hidden, bias, role="values"),
            ],
            (scope / "o_proj").linear(hidden, spec.heads * width),
            self.rope_of(index),
            sinks=sinks,
            value_dim=width,
            factor=constant(scope.name, self.settings.number("attention_value_scale", 1.0)),
        )

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        if not self.is_sparse(index, default=self.marks("moe_layer_freq", index, index > 0)):
            return super().mlp(scope, index)
        scale = settings.number("routed_scaling_factor", 1.0)
        return grouped_mixture(scope, settings, scale, self.activation)
