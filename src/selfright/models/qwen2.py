"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from selfright.models.blocks import Mixer
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.source import Scope
from selfright.weights.gguf.layout import GgufLayout


class QwenWindows(Llama):
    """Qwen's sliding window is off unless asked for, and then spares the first layers."""

    defaults: ClassVar = {"sliding_window": 4096}
    # Without use_sliding_window, which a config may leave out.
    inert_settings: ClassVar[Sequence[str]] = ("sliding_window", "max_window_layers", "layer_types")

    def window(self, index: int) -> int | None:
        settings = self.settings
        if not settings.flag("use_sliding_window", False):
            return None
        late = index >= settings.count("max_window_layers", 28, least=0)
        slides = self.layer_is(index, "sliding_attention", default=late)
        return settings.optional_size("sliding_window") if slides else None


class Qwen2(QwenWindows):
    architectures = ("Qwen2ForCausalLM",)
    model_types = ("qwen2",)
    gguf = GgufLayout("qwen2", "qwen2", GGUF_MODULES)

    def mixer(self, layer: Scope, index: int) -> Mixer:
        return self.attention(layer / "self_attn", index, qkv_bias=True, output_bias=False)
