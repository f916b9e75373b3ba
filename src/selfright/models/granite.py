"""Granite 3: Llama with multipliers on its embeddings, attention, residuals and logits.

Each half of a layer adds `residual_multiplier` times its result. Here the stream is held divided
by that multiplier, so the sums are plain ones. Only norms read the stream, and they undo any scale
if their epsilon is scaled to match.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from selfright.models.blocks import RMSNorm
from selfright.models.llama import LLAMA_GGUF, Llama
from selfright.models.source import Scope, Source
from selfright.ops import Attention, Ops, Tensor

GGUF_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite(Llama):
    architectures = ("GraniteForCausalLM",)
    model_types = ("granite",)
    gguf = replace(
        LLAMA_GGUF, architecture="granite", model_type="granite", settings=GGUF_MULTIPLIERS
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.embedding_scale = self.settings.number("embedding_multiplier", 1.0) * self.stream_scale
        divisor = self.settings.number("logits_scaling", 1.0)
        if source.pooling is None or source.pooling.score_tokens:
            # The head is linear, and its input is far narrower than the logits.
            weight = self.final_norm.weight.map(lambda weight: weight / divisor)
            self.final_norm = replace(self.final_norm, weight=weight)

    @cached_property
    def stream_scale(self) -> float:
        return 1 / self.settings.number("residual_multiplier", 1.0)

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding, self.embedding_scale)

    def norm(self, scope: Scope, size: int) -> RMSNorm:
        return replace(super().norm(scope, size), eps=self.eps * self.stream_scale**2)

    def attention_spec(self, index: int) -> Attention:
        scale = self.settings.number("attention_multiplier", 1.0)
        return replace(super().attention_spec(index), scale=scale)
