"""SmolLM3: Llama with no rope in some layers, which may have a window in its place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from selfright.models.llama import LLAMA_GGUF, Llama
from selfright.ops import Rope


class SmolLM3(Llama):
    architectures: ClassVar[Sequence[str]] = ("SmolLM3ForCausalLM",)
    model_types: ClassVar[Sequence[str]] = ("smollm3",)
    gguf = replace(
        LLAMA_GGUF,
        architecture="smollm3",
        model_type="smollm3",
        settings={"attention.rope_pattern": "no_rope_layers"},
    )
    defaults: ClassVar = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
    inert_settings: ClassVar[Sequence[str]] = ("max_window_layers",)  # its config began as Qwen's

    def rope_of(self, index: int) -> Rope | None:
        period = self.settings.count("no_rope_layer_interval", 4)
        usual = [(layer + 1) % period for layer in range(self.depth)]
        has_rope = self.settings.items("no_rope_layers", int, []) or usual  # in spite of its name
        if len(has_rope) < self.depth:
            raise self.settings.error("no_rope_layers", f"the model has {self.depth} layers")
        return self.rope if has_rope[index] else None

    def window(self, index: int) -> int | None:
        asked = self.settings.flag("use_sliding_window", False)
        slides = self.layer_is(index, "sliding_attention", asked and self.rope_of(index) is None)
        return self.settings.optional_size("sliding_window") if slides else None
