"""Qwen3, dense and mixture-of-experts: Llama with normalised queries and keys."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import FeedForward
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.gguf_names import EXPERT_MODULES, EXPERT_SETTINGS
from selfright.models.llama import GGUF_MODULES
from selfright.models.qwen2 import QwenWindows
from selfright.models.source import Scope
from selfright.ops import Router
from selfright.weights.gguf.layout import GgufLayout


class Qwen3(QwenWindows):
    architectures = ("Qwen3ForCausalLM",)
    model_types = ("qwen3",)
    gguf = GgufLayout("qwen3", "qwen3", GGUF_MODULES)
    defaults: ClassVar = {**QwenWindows.defaults, "head_dim": 128}
    inert_settings = (*QwenWindows.inert_settings, "*qk_*norm")  # it always has them
    has_qk_norms = True


class Qwen3Moe(Qwen3):
    architectures = ("Qwen3MoeForCausalLM",)
    model_types = ("qwen3_moe",)
    gguf = GgufLayout(
        "qwen3moe",
        "qwen3_moe",
        GGUF_MODULES | EXPERT_MODULES,
        EXPERT_SETTINGS,
        implied=lambda config: {"norm_topk_prob": True},
    )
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
        return MixtureOfExperts.load(scope, settings, settings.count(key), router, self.activation)
