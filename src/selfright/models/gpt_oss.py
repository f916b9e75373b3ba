"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from selfright.models import gguf_names as names
from selfright.models.blocks import FeedForward, Mixer
from selfright.models.blocks.experts import MixtureOfExperts, check_router
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.source import Scope, split_heads
from selfright.ops import Clamp, Expert, Router
from selfright.ops.matrices import Dense, Linear, Matrix, Rows, Vector
from selfright.weights.gguf.layout import GgufLayout, StoredLayer
from selfright.weights.gguf.restoring import joined, require

_GGUF_NAMES = {
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}


def _implied_by_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    """The first files do not state `truncate`. One that states no YaRN has none."""
    rope = config["rope_scaling"]
    return {"rope_scaling": rope and rope | {"truncate": False}, "rope_parameters": None}


def _gates_and_ups(layer: StoredLayer) -> Matrix:
    gates = layer["ffn_gate_exps.weight"]
    return joined([gates, layer["ffn_up_exps.weight"]], gates.outputs)


def _gate_and_up_biases(layer: StoredLayer) -> Matrix:
    gates, ups = layer["ffn_gate_exps.bias"], layer["ffn_up_exps.bias"]
    require(ups, (ups.outputs, ups.inputs) == (gates.outputs, gates.inputs))

    def read(start: int, stop: int) -> Rows:
        pairs = np.stack([gates.decode(start, stop), ups.decode(start, stop)], axis=-1)
        return Rows(pairs.reshape(stop - start, -1))

    return Matrix(gates.name, gates.outputs, 2 * gates.inputs, Dense("float32"), read)


class GptOss(Llama):
    architectures = ("GptOssForCausalLM",)
    model_types = ("gpt_oss",)
    gguf = GgufLayout(
        "gpt-oss",
        "gpt_oss",
        GGUF_MODULES | names.POST_ATTENTION_NORM | names.in_layers(_GGUF_NAMES),
        names.EXPERT_SETTINGS,
        implied=_implied_by_gguf,
        restored={
            "model.layers.*.mlp.experts.gate_up_proj": _gates_and_ups,
            "model.layers.*.mlp.experts.gate_up_proj_bias": _gate_and_up_biases,
        },
    )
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
