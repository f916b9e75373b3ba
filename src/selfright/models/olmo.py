"""OLMo 2 and Olmo 3: each half of a layer normalises its result, and not its input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from selfright.models.blocks import Layer, SandwichLayer
from selfright.models.blocks.rope import RopeSettings
from selfright.models.gguf_names import SANDWICH_NORMS, WINDOW_SETTINGS, layer_types
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.source import Scope
from selfright.ops import Ops, Tensor
from selfright.weights.gguf.layout import GgufLayout


def _unchanged(ops: Ops, x: Tensor) -> Tensor:
    return x


def _implied_by_gguf(config: Mapping[str, Any]) -> dict[str, Any]:
    """Olmo 3's files call themselves olmo2."""
    if "sliding_window" not in config:
        return {}
    kinds = layer_types(config.get("_slides", ()), "sliding_attention")
    return {"model_type": "olmo3", "layer_types": kinds or None}


class Olmo2(Llama):
    architectures = ("Olmo2ForCausalLM",)
    model_types = ("olmo2",)
    gguf = GgufLayout(
        "olmo2",
        "olmo2",
        GGUF_MODULES | SANDWICH_NORMS,
        WINDOW_SETTINGS,
        _implied_by_gguf,
    )
    defaults: ClassVar = {"rms_norm_eps": 1e-5}
    has_qk_norms = qk_norms_span_heads = True

    def layer(self, scope: Scope, index: int) -> Layer:
        return SandwichLayer(
            _unchanged,
            self.mixer(scope, index),
            _unchanged,
            self.mlp(scope / "mlp", index),
            self.norm(scope / "post_attention_layernorm", self.hidden),
            self.norm(scope / "post_feedforward_layernorm", self.hidden),
        )


class Olmo3(Olmo2):
    """Most layers have a window, and only the others' rope is stretched."""

    architectures = ("Olmo3ForCausalLM",)
    model_types = ("olmo3",)
    defaults: ClassVar = {**Olmo2.defaults, "rope_theta": 500000.0, "sliding_window": 4096}

    def window(self, index: int) -> int | None:
        slides = self.layer_is(index, "sliding_attention", default=(index + 1) % 4 > 0)
        return self.settings.size("sliding_window") if slides else None

    def window_theta(self) -> float:
        return RopeSettings(self.settings).theta
