"""Mixtral: Mistral with a mixture of experts in every layer."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from selfright.models.blocks import FeedForward
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.gguf_names import EXPERT_SETTINGS, numbered_expert_names
from selfright.models.llama import GGUF_MODULES, LLAMA_GGUF
from selfright.models.mistral import Mistral
from selfright.models.source import Scope
from selfright.ops import Router


class Mixtral(Mistral):
    architectures = ("MixtralForCausalLM",)
    model_types = ("mixtral",)
    gguf = replace(
        LLAMA_GGUF,
        model_type="mixtral",
        modules=GGUF_MODULES | numbered_expert_names("block_sparse_moe"),
        settings=EXPERT_SETTINGS,
    )
    defaults: ClassVar = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        return MixtureOfExperts.load(
            scope.parent.find("block_sparse_moe", "mlp", holding="gate.weight"),
            settings,
            settings.count("num_experts", settings.count("num_local_experts", 8)),
            Router(settings.count("num_experts_per_tok", 2)),
            self.activation,
            width_key="intermediate_size",
            names=("w1", "w3", "w2"),
        )
