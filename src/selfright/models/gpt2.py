"""GPT-2."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from selfright.models.blocks import MLP, Layer, LayerNorm, SelfAttention, split_qkv
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import Transformer, even_heads
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Linear


class GPT2(Transformer):
    architectures = ("GPT2LMHeadModel",)
    model_types = ("gpt2",)
    defaults: ClassVar = {"tie_word_embeddings": True}

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        settings.only("add_cross_attention", False)
        self.hidden = settings.size("n_embd")
        self.eps = settings.number("layer_norm_epsilon", 1e-5)
        source.ignored.extend(["*.attn.bias", "*.attn.masked_bias"])  # a stored causal mask

        body = source.root.find("", "transformer", holding="wte.weight")
        self.embedding = self.load_embedding(body / "wte", self.hidden)
        self.positions = self.load_positions(body / "wpe", self.hidden)
        depth = settings.count("n_layer")
        self.layers = [self.layer(body / "h" / index, index) for index in range(depth)]
        self.final_norm = LayerNorm(body / "ln_f", self.hidden, self.eps)
        self.head = self.load_head(source.root / "lm_head", self.embedding)

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        return settings.size("n_positions")

    def layer(self, scope: Scope, index: int) -> Layer:
        settings, hidden = self.settings, self.hidden
        inner = settings.size("n_inner", 4 * hidden)
        spec = even_heads(settings, hidden, "n_head")
        scale = spec.scale if settings.flag("scale_attn_weights", True) else 1.0
        if settings.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= index + 1
        return Layer(
            LayerNorm(scope / "ln_1", hidden, self.eps),
            SelfAttention(
                replace(spec, scale=scale),
                split_qkv(_conv1d(scope / "attn.c_attn", 3 * hidden, hidden), hidden, hidden),
                _conv1d(scope / "attn.c_proj", hidden, hidden),
            ),
            LayerNorm(scope / "ln_2", hidden, self.eps),
            MLP(
                _conv1d(scope / "mlp.c_fc", inner, hidden),
                _conv1d(scope / "mlp.c_proj", hidden, inner),
                settings.activation("activation_function", "gelu_new"),
            ),
        )

    def embed(self, ops: Ops) -> Tensor:
        return ops.add(ops.embed(self.embedding), ops.embed_positions(self.positions))

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self.final_norm(ops, x)


def _conv1d(scope: Scope, outputs: int, inputs: int) -> Linear:
    """GPT-2 stores its projections as [inputs, outputs]."""
    return scope.checkpoint.linear(scope.name, outputs, inputs, bias=True, transposed=True)
