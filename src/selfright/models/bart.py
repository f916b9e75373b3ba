"""BART."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import MLP, Layer, LayerNorm, PostNormLayer, SelfAttention
from selfright.models.encoder_decoder import CrossAttention, EncoderDecoder
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import even_heads
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Linear, Matrix
from selfright.protocol.encoder_decoder import EncoderLimits
from selfright.weights.precision import Role

EPS = 1e-5
_FIRST_POSITION = 2


class BartLayers(EncoderDecoder):
    """The two stacks of layers, which Whisper names as BART does."""

    defaults: ClassVar = {"tie_word_embeddings": True}
    inert_settings = ("num_hidden_layers", "extra_pos_embeddings", "normalize_embedding")
    norms_last: ClassVar[bool]
    key_bias: ClassVar[bool]

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.hidden = self.settings.size("d_model")
        self.body = source.root.find("model", "", holding="decoder.embed_positions.weight")
        self.encoder_layers = [self._layer(scope, "encoder") for scope in self._scopes("encoder")]
        self.layers = [self._layer(scope, "decoder") for scope in self._scopes("decoder")]
        self.cross = [
            CrossAttention.like(
                self._attention(scope, "encoder_attn", "decoder"),
                self.norm(scope / "encoder_attn_layer_norm"),
                self.norms_last,
            )
            for scope in self._scopes("decoder")
        ]

    def norm(self, scope: Scope) -> LayerNorm:
        return LayerNorm(scope, self.hidden, EPS)

    def linear(self, scope: Scope, outputs: int, inputs: int, bias: bool, role: Role) -> Linear:
        layer = scope.linear(outputs, inputs, bias, role)
        return Linear(self.held(layer.matrix), layer.bias)

    def held(self, matrix: Matrix) -> Matrix:
        """In the form that it is to have in memory."""
        return matrix

    def _scopes(self, side: str) -> list[Scope]:
        depth = self.settings.count(f"{side}_layers")
        return [self.body / side / "layers" / index for index in range(depth)]

    def _layer(self, scope: Scope, side: str) -> Layer:
        hidden, inner = self.hidden, self.settings.size(f"{side}_ffn_dim")
        return (PostNormLayer if self.norms_last else Layer)(
            self.norm(scope / "self_attn_layer_norm"),
            self._attention(scope, "self_attn", side),
            self.norm(scope / "final_layer_norm"),
            MLP(
                self.linear(scope / "fc1", inner, hidden, True, _role(side)),
                self.linear(scope / "fc2", hidden, inner, True, _role(side)),
                self.settings.activation("activation_function", "gelu"),
            ),
        )

    def _attention(self, layer: Scope, name: str, side: str) -> SelfAttention:
        scope, hidden, role = layer / name, self.hidden, _role(side)
        return SelfAttention(
            even_heads(self.settings, hidden, f"{side}_attention_heads"),
            [
                self.linear(scope / "q_proj", hidden, hidden, True, role),
                self.linear(scope / "k_proj", hidden, hidden, self.key_bias, role),
                self.linear(scope / "v_proj", hidden, hidden, True, "values"),
            ],
            self.linear(scope / "out_proj", hidden, hidden, True, role),
            causal=side == "decoder",
        )


def _role(side: str) -> Role:
    return "encoder" if side == "encoder" else "projection"


class Bart(BartLayers):
    architectures = ("BartForConditionalGeneration",)
    model_types = ("bart",)
    norms_last = key_bias = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        hidden, root = self.hidden, source.root
        self.limits = EncoderLimits(source.max_model_len)
        self.scale = hidden**0.5 if self.settings.flag("scale_embedding", False) else 1.0
        # One table, which a checkpoint may store under any of its names.
        source.ignored.extend(["*coder.embed_tokens.weight", "*coder.version"])
        shared = self.body.find("shared", "decoder.embed_tokens", holding="weight")
        self.embedding = self.load_embedding(shared, hidden)
        self.positions, self.embedding_norms = {}, {}
        for side in ("encoder", "decoder"):
            table = self.body / side / "embed_positions"
            self.positions[side] = self.load_positions(table, hidden, _FIRST_POSITION)
            self.embedding_norms[side] = self.norm(self.body / side / "layernorm_embedding")
        self.head = self.load_head(root / "lm_head", self.embedding)
        bias = root / "final_logits_bias"
        self.head_bias = bias.vector(self.vocab_size) if bias.exists() else None

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        return settings.size("max_position_embeddings")

    def embed_for_encoder(self, ops: Ops) -> Tensor:
        return self._embed(ops, "encoder")

    def embed(self, ops: Ops) -> Tensor:
        return self._embed(ops, "decoder")

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return x

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        assert self.head is not None
        return ops.linear(x, Linear(self.head, self.head_bias))

    def _embed(self, ops: Ops, side: str) -> Tensor:
        positions = ops.embed_positions(self.positions[side], _FIRST_POSITION)
        x = ops.add(ops.embed(self.embedding, self.scale), positions)
        return self.embedding_norms[side](ops, x)
