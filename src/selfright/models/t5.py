"""T5, in its first form and as version 1.1, which Flan-T5 has."""

from __future__ import annotations

from typing import ClassVar

from selfright.models.blocks import MLP, FeedForward, GatedMLP, Layer, RMSNorm, SelfAttention
from selfright.models.blocks.distance_bias import bucketed_bias
from selfright.models.encoder_decoder import CrossAttention, EncoderDecoder
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.ops import Attention, Ops, Tensor
from selfright.ops.matrices import Vector
from selfright.protocol.encoder_decoder import EncoderLimits

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-relu": "relu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
}


class T5(EncoderDecoder):
    architectures = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
    model_types = ("t5",)
    defaults: ClassVar = {"tie_word_embeddings": True}
    inert_settings = ("n_positions",)  # it sets only the usual context

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings, root = self.settings, source.root
        self.hidden = hidden = settings.size("d_model")
        self.limits = EncoderLimits(source.max_model_len)
        heads = settings.count("num_heads")
        self.spec = Attention(heads, heads, settings.count("d_kv"), scale=1.0)
        # Copies of the shared table, and a table that the first checkpoints kept and never read.
        source.ignored.extend(["*coder.embed_tokens.weight", "*.EncDecAttention.relative_*"])
        shared = root.find("shared", "decoder.embed_tokens", holding="weight")
        self.embedding = self.load_embedding(shared, hidden)

        depth = settings.count("num_layers")
        self.encoder_layers = self._stack("encoder", depth)
        self.encoder_norm = self._norm(root / "encoder.final_layer_norm")
        self.layers = self._stack("decoder", settings.count("num_decoder_layers", depth))
        self.cross = [
            CrossAttention.like(
                self._attention(block / "layer.1.EncDecAttention"),
                self._norm(block / "layer.1.layer_norm"),
            )
            for block in (root / "decoder.block" / index for index in range(len(self.layers)))
        ]
        norm = self._norm(root / "decoder.final_layer_norm")
        # Only the first form, whose head is tied, scales the head's input.
        scale = hidden**-0.5 if settings.flag("scale_decoder_outputs", self._is_tied) else 1.0
        self.final_norm = RMSNorm(norm.weight.map(lambda weight: weight * scale), norm.eps)
        self.head = self.load_head(root / "lm_head", self.embedding)

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        return settings.size("n_positions", 512)

    def embed_for_encoder(self, ops: Ops) -> Tensor:
        return self.embed(ops)

    def finish_encoder(self, ops: Ops, x: Tensor) -> Tensor:
        return self.encoder_norm(ops, x)

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self.final_norm(ops, x)

    def _stack(self, side: str, depth: int) -> list[Layer]:
        """All of its layers use the first one's bias."""
        blocks = [self.source.root / side / "block" / index for index in range(depth)]
        decodes = side == "decoder"
        bias = bucketed_bias(
            blocks[0] / "layer.0.SelfAttention.relative_attention_bias.weight",
            self.spec.heads,
            self.settings.count("relative_attention_num_buckets", 32, least=4),
            self.settings.count("relative_attention_max_distance", 128),
            bidirectional=not decodes,
        )
        layers = []
        for block in blocks:
            first, last = block / "layer.0", block / "layer" / (2 if decodes else 1)
            layers.append(
                Layer(
                    self._norm(first / "layer_norm"),
                    self._attention(first / "SelfAttention", decodes, bias),
                    self._norm(last / "layer_norm"),
                    self._mlp(last / "DenseReluDense"),
                )
            )
        return layers

    def _attention(
        self, scope: Scope, causal: bool = False, bias: Vector | None = None
    ) -> SelfAttention:
        hidden, inner = self.hidden, self.spec.heads * self.spec.head_dim
        q, k = ((scope / name).linear(inner, hidden) for name in "qk")
        return SelfAttention(
            self.spec,
            [q, k, (scope / "v").linear(inner, hidden, role="values")],
            (scope / "o").linear(hidden, inner),
            causal=causal,
            distance_bias=bias,
        )

    def _mlp(self, scope: Scope) -> FeedForward:
        hidden, inner = self.hidden, self.settings.size("d_ff")
        kind = self.settings.choice("feed_forward_proj", _ACTIVATIONS, "relu")
        activation = self.settings.activation("dense_act_fn", _ACTIVATIONS[kind])
        down = (scope / "wo").linear(hidden, inner, role="outer_mlp")
        if not self.settings.flag("is_gated_act", kind.startswith("gated")):
            return MLP((scope / "wi").linear(inner, hidden), down, activation)
        gate, up = ((scope / name).linear(inner, hidden) for name in ("wi_0", "wi_1"))
        return GatedMLP(gate, up, down, activation)

    def _norm(self, scope: Scope) -> RMSNorm:
        eps = self.settings.number("layer_norm_epsilon", 1e-6)
        return RMSNorm((scope / "weight").vector(self.hidden), eps)
