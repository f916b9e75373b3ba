"""Mistral: Llama with a sliding window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from selfright.models.llama import Llama


class Mistral(Llama):
    architectures: ClassVar[Sequence[str]] = ("MistralForCausalLM", "MinistralForCausalLM")
    model_types: ClassVar[Sequence[str]] = ("mistral", "ministral")
    defaults: ClassVar = {"sliding_window": 4096, "num_key_value_heads": 8}

    def window(self, index: int) -> int | None:
        self.settings.only("llama_4_scaling")
        slides = self.layer_is(index, "sliding_attention", default=True)
        return self.settings.optional_size("sliding_window") if slides else None
