"""MiniMax M2 to M2.7: Mixtral's experts under a sigmoid router, and one norm over all heads."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

from selfright.models import gguf_names as names
from selfright.models.blocks import FeedForward
from selfright.models.blocks.experts import MixtureOfExperts
from selfright.models.blocks.rope import RopeSettings
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.source import Scope, Source
from selfright.ops import Rope, Router
from selfright.weights.gguf.layout import GgufLayout


class MiniMaxM2(Llama):
    architectures = ("MiniMaxM2ForCausalLM",)
    model_types = ("minimax_m2",)
    gguf = GgufLayout(
        "minimax-m2",
        "minimax_m2",
        GGUF_MODULES
        | names.numbered_expert_names("block_sparse_moe")
        | names.in_layers({"block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias"}),
        names.EXPERT_SETTINGS,
    )
    defaults: ClassVar = {"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6}
    inert_settings = ("shared_moe_mode", "layernorm_linear_attention_beta")  # it has neither block
    has_qk_norms = qk_norms_span_heads = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        settings.only("qk_norm_type", "per_layer")
        settings.only("scoring_func", "sigmoid")
        settings.only("shared_intermediate_size", 0)
        for key in ("use_qk_norm", "use_routing_bias"):
            settings.only(key, True)
        for key in ("layernorm_full_attention_beta", "layernorm_mlp_beta"):
            settings.only(key, 1)
        if set(settings.items("attn_type_list", int, [])) - {1}:
            raise settings.error("attn_type_list", "each layer must be 1, which is full attention")

    @cached_property
    def rope(self) -> Rope:
        share = self.settings.size("rotary_dim", self.head_dim) / self.head_dim
        settings = RopeSettings(self.settings.with_defaults({"partial_rotary_factor": share}))
        return settings.build(self.head_dim, self.source.max_model_len)

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        scope = scope.parent.find("block_sparse_moe", "mlp", holding="gate.weight")
        count = settings.count("num_experts", settings.count("num_local_experts", 256))
        bias = (scope / "e_score_correction_bias").vector(count)
        return MixtureOfExperts.load(
            scope,
            settings,
            count,
            Router(settings.count("num_experts_per_tok", 8), "sigmoid", bias=bias),
            self.activation,
            width_key="intermediate_size",
            names=("w1", "w3", "w2"),
        )
