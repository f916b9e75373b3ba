"""Gemma 3's language model: local and global layers, with a norm on both sides of each half."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from selfright.models.blocks import Layer, RMSNorm, SelfAttention
from selfright.models.interface import constant_input
from selfright.models.llama import GGUF_MODULES, Llama
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.vision.siglip import Gemma3Tower
from selfright.models.vision.tower import see_whole_images
from selfright.ops import Attention, Ops, Tensor
from selfright.weights.gguf.layout import GgufLayout


def _implied_by_gguf(config: Mapping[str, Any]) -> dict[str, int]:
    is_27b = config.get("num_hidden_layers") == 62
    even_share = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": even_share if is_27b else config["head_dim"],
        "sliding_window_pattern": 6 if "sliding_window" in config else 1,
    }


class Gemma3(Llama):
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    model_types = ("gemma3", "gemma3_text")
    gguf = GgufLayout(
        "gemma3",
        "gemma3_text",
        GGUF_MODULES
        | {
            "model.layers.*.post_attention_layernorm": "blk.*.post_attention_norm",
            "model.layers.*.pre_feedforward_layernorm": "blk.*.ffn_norm",
            "model.layers.*.post_feedforward_layernorm": "blk.*.post_ffw_norm",
        },
        settings={
            "rope.freq_base_swa": "rope_local_base_freq",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        implied=_implied_by_gguf,
        norm_offset=1.0,
    )
    defaults: ClassVar = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    body_names = ("model", "language_model.model", "model.language_model", "")
    head_names = ("lm_head", "language_model.lm_head")
    activation_key = "hidden_activation"
    has_qk_norms = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("attn_logit_softcapping")
        self.settings.only("final_logit_softcapping")
        if self.is_encoder(self.settings):
            radius = self.settings.size("sliding_window") // 2
            self.token_inputs = {"window": constant_input(radius, radius)}
        self.vision = Gemma3Tower.load(source, self.hidden)
        if self.vision:
            see_whole_images(self, lambda index: True)

    @classmethod
    def is_encoder(cls, settings: Settings) -> bool:
        """EmbeddingGemma is."""
        return settings.flag("use_bidirectional_attention", False)

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        """Unlike others with linear scaling, it states its length already stretched."""
        return settings.size("max_position_embeddings")

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding, self.hidden**0.5)

    def layer(self, scope: Scope, index: int) -> Layer:
        return self.sandwich_layer(scope, index)

    def norm(self, scope: Scope, size: int) -> RMSNorm:
        return super().norm(scope, size).zero_centred()

    def attention(
        self, scope: Scope, index: int, qkv_bias: bool, output_bias: bool
    ) -> SelfAttention:
        block = super().attention(scope, index, qkv_bias, output_bias)
        if not self.is_encoder(self.settings):
            return block
        reach = "window" if block.spec.window else None
        return replace(block, spec=replace(block.spec, window=None), causal=False, reach=reach)

    def attention_spec(self, index: int) -> Attention:
        scale = self.settings.number("query_pre_attn_scalar") ** -0.5
        return replace(super().attention_spec(index), scale=scale)

    def window(self, index: int) -> int | None:
        period = self.settings.count("sliding_window_pattern", 6)
        slides = self.layer_is(index, "sliding_attention", default=(index + 1) % period > 0)
        return self.settings.size("sliding_window") if slides else None

    def window_theta(self) -> float:
        return self.settings.number("rope_local_base_freq", 10000.0)
