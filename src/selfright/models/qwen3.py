"""Qwen3, dense and mixture-of-experts: Llama with normalised queries and keys."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import FeedForward
from selfright.models.experts import MixtureOfExperts
from selfright.models.qwen2 import QwenWindows
from selfright.models.source import Scope
from selfright.ops import Router


class Qwen3(QwenWindows):
    defaults: ClassVar = {**QwenWindows.defaults, "head_dim": 128}
    has_qk_norms = True


class Qwen3Moe(Qwen3):
    defaults: ClassVar = QwenWindows.defaults

    def window(self, index: int) -> int | None:
        slides = self.settings.flag("use_sliding_window", False)
        return self.settings.optional_size("sliding_window") if slides else None

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        dense = settings.items("mlp_only_layers", int, [])
        if index in dense or (index + 1) % settings.count("decoder_sparse_step", 1):
            return super().mlp(scope, index)
        router = Router(
            settings.count("num_experts_per_tok"), normalize=settings.flag("norm_topk_prob", False)
        )
        key = "num_local_experts" if settings.has("num_local_experts") else "num_experts"
        return MixtureOfExperts(scope, settings, settings.count(key), router, self.activation)
