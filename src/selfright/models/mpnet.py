"""MPNet: RoBERTa with no token types, and one bias by distance that all layers share."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from selfright.models.bert import Names, Roberta
from selfright.models.blocks import SelfAttention
from selfright.models.blocks.distance_bias import bucketed_bias
from selfright.models.source import Scope
from selfright.ops.matrices import Vector

# transformers fixes both, whatever the config says.
_BUCKETS = 32
_MAX_DISTANCE = 128


class MPNet(Roberta):
    architectures = ("MPNetModel", "MPNetForMaskedLM")
    model_types = ("mpnet",)
    body_names = ("", "mpnet")
    names = Names(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    usual_types = 0

    def attention(self, layer: Scope) -> SelfAttention:
        return replace(super().attention(layer), distance_bias=self._distance_bias)

    @cached_property
    def _distance_bias(self) -> Vector:
        self.settings.only("relative_attention_num_buckets", _BUCKETS)
        self.settings.only("pad_token_id", 1)
        weight = self.body / "encoder.relative_attention_bias.weight"
        return bucketed_bias(weight, self.spec.heads, _BUCKETS, _MAX_DISTANCE, bidirectional=True)
