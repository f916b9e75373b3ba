"""Qwen3-Next: Qwen3.5's layers, with no images, and with DeltaNet's projections fused."""

from __future__ import annotations

from selfright.models.blocks import FeedForward
from selfright.models.blocks.delta_net import GatedDeltaNet
from selfright.models.llama import Llama
from selfright.models.qwen3_5 import Qwen3_5Moe
from selfright.models.qwen3_5_gguf import QWEN3_NEXT
from selfright.models.source import Scope, split_heads
from selfright.ops.matrices import Linear


class _FusedDeltaNet(GatedDeltaNet):
    def load_inputs(self, scope: Scope, hidden: int, keys: int, values: int) -> list[Linear]:
        """Each key head's outputs lie together, with those of the value heads that read it."""
        rule = self.rule
        readers = rule.value_heads // rule.key_heads
        widths = [rule.key_dim] * 2 + [readers * rule.value_dim] * 2
        qkvz = (scope / "in_proj_qkvz").linear(2 * (keys + values), hidden, role="values")
        ba = (scope / "in_proj_ba").linear(2 * rule.value_heads, hidden, role="decay")
        b, a = split_heads(ba, readers, readers)
        return [*split_heads(qkvz, *widths), a, b]


class Qwen3Next(Qwen3_5Moe):
    architectures = ("Qwen3NextForCausalLM",)
    model_types = ("qwen3_next",)
    gguf = QWEN3_NEXT
    delta_net = _FusedDeltaNet

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        dense = settings.items("mlp_only_layers", int, [])
        if index in dense or (index + 1) % settings.count("decoder_sparse_step", 1):
            return Llama.mlp(self, scope, index)
        return self.mixture(scope, settings.flag("norm_topk_prob", True))
