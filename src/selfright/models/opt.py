"""OPT. The 350m model has narrower embeddings than layers, and normalises after each half."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import MLP, Layer, LayerNorm, PostNormLayer, SelfAttention, load_qkv
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import Transformer, even_heads
from selfright.ops import Ops, Tensor

_EPS = 1e-5
_UNUSED_POSITIONS = 2  # the table's first rows stood for padding in training


class OPT(Transformer):
    architectures = ("OPTForCausalLM",)
    model_types = ("opt",)
    defaults: ClassVar = {"tie_word_embeddings": True}

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        settings.only("layer_norm_elementwise_affine", True)
        self.hidden = hidden = settings.size("hidden_size")
        self.norm_first = settings.flag("do_layer_norm_before", True)
        source.ignored.append("*decoder.version")  # left by the framework that trained it

        body = source.root.find("model.decoder", "decoder", holding="embed_tokens.weight")
        width = settings.size("word_embed_proj_dim", hidden)
        self.embedding = self.load_embedding(body / "embed_tokens", width)
        self.positions = self.load_positions(body / "embed_positions", hidden, _UNUSED_POSITIONS)
        self.project_in = self.project_out = self.final_norm = None
        if width != hidden:
            self.project_in = (body / "project_in").linear(hidden, width, role="vocabulary")
            self.project_out = (body / "project_out").linear(width, hidden, role="vocabulary")
        depth = settings.count("num_hidden_layers")
        self.layers = [self.layer(body / "layers" / index) for index in range(depth)]
        if self.norm_first and not settings.flag("_remove_final_layer_norm", False):
            self.final_norm = LayerNorm(body / "final_layer_norm", hidden, _EPS)
        self.head = self.load_head(source.root / "lm_head", self.embedding)

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        return settings.size("max_position_embeddings")

    def layer(self, scope: Scope) -> Layer:
        settings, hidden = self.settings, self.hidden
        inner, bias = settings.size("ffn_dim"), settings.flag("enable_bias", True)
        return (Layer if self.norm_first else PostNormLayer)(
            LayerNorm(scope / "self_attn_layer_norm", hidden, _EPS),
            SelfAttention(
                even_heads(settings, hidden, "num_attention_heads"),
                load_qkv(scope / "self_attn", hidden, hidden, hidden, bias),
                (scope / "self_attn.out_proj").linear(hidden, hidden, bias),
            ),
            LayerNorm(scope / "final_layer_norm", hidden, _EPS),
            MLP(
                (scope / "fc1").linear(inner, hidden, bias),
                (scope / "fc2").linear(hidden, inner, bias),
                settings.activation("activation_function", "relu"),
            ),
        )

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding)
        positions = ops.embed_positions(self.positions, _UNUSED_POSITIONS)
        if self.project_in is None:
            return ops.add(x, positions)
        return ops.linear(x, self.project_in, residual=positions)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        if self.final_norm is not None:
            x = self.final_norm(ops, x)
        return x if self.project_out is None else ops.linear(x, self.project_out)
