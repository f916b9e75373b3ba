"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from selfright.models.blocks import FeedForward, Mixer
from selfright.models.blocks.experts import MixtureOfExperts, check_router
from selfright.models.llama import Llama
from selfright.models.source import Scope, split_heads
from selfright.ops import Clamp, Expert, Router
from selfright.ops.matrices import Linear, Vector


class GptOss(Llama):
    architectures = ("GptOssForCausalLM",)
    model_types = ("gpt_oss",)
    defaults: ClassVar = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    }
    inert_settings = ("experts_per_token",)  # it repeats num_experts_per_tok

    def window(self, index: int) -> int | None:
        slides = self.layer_is(index, "sliding_attention", default=index % 2 == 0)
        return self.settings.size("sliding_window") if slides else None

    def mixer(self, layer: Scope, index: int) -> Mixer:
        scope, bias = layer / "self_attn", self.settings.flag("attention_bias", True)
        attention = self.attention(scope, index, qkv_bias=bias, output_bias=bias)
        return replace(attention, sinks=(scope / "sinks").vector(self.heads))

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings, hidden = self.settings, self.hidden
        settings.only("hidden_act", "silu", "swish")
        count = settings.count("num_experts", settings.count("num_local_experts", 128))
        inner = settings.size("intermediate_size")
        router = Router(settings.count("num_experts_per_tok", 4))
        check_router(router, count, settings)
        fused = _unstack(scope / "experts.gate_up_proj", count, 2 * inner, hidden)
        downs = _unstack(scope / "experts.down_proj", count, hidden, inner)
        # The outputs of the gate and of the up projection take turns.
        pairs = [split_heads(each, 1, 1) for each in fused]
        return MixtureOfExperts(
            (scope / "router").linear(count, hidden, bias=True, role="router"),
            router,
            [Expert(gate, up, down) for (gate, up), down in zip(pairs, downs, strict=True)],
            self.activation,
            clamp=Clamp(
                limit=settings.number("swiglu_limit", 7.0),
                alpha=settings.number("swiglu_alpha", 1.702),
            ),
        )


def _unstack(scope: Scope, count: int, outputs: int, inputs: int) -> list[Linear]:
    """One for each expert, from weights [count, inputs, outputs] and biases [count, outputs]."""
    weights = scope.checkpoint.matrix(scope.name, count * outputs, inputs, transposed=True)
    biases = scope.checkpoint.matrix(f"{scope.name}_bias", count, outputs)

    def projection(at: int) -> Linear:
        bias = Vector(f"{biases.name}[{at}]", outputs, lambda: biases.decode(at, at + 1)[0])
        return Linear(weights.slice(at * outputs, (at + 1) * outputs), bias)

    return [projection(at) for at in range(count)]
