"""ModernBERT: an encoder with rope and gated MLPs, most of whose layers see only nearby tokens."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.models.blocks import GatedMLP, Layer, LayerNorm, SelfAttention, split_qkv
from selfright.models.blocks.rope import RopeSettings
from selfright.models.interface import constant_input
from selfright.models.pooling.head import Normalising, Projection, Step
from selfright.models.source import Scope, Source, split_outputs
from selfright.models.transformer import Transformer, even_heads
from selfright.ops import Ops, Rope, Tensor

_HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU", "tanh": "Tanh"}


class ModernBert(Transformer):
    architectures = ("ModernBertModel", "ModernBertForMaskedLM")
    model_types = ("modernbert",)
    # Published configs have these, and transformers reads only the last three, in training.
    inert_settings = (
        *("layer_norm_eps", "position_embedding_type"),
        *("decoder_bias", "sparse_pred*", "repad_logits_with_grad"),
    )
    causal = False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        self.hidden = settings.size("hidden_size")
        self.spec = even_heads(settings, self.hidden, "num_attention_heads")
        radius = settings.size("local_attention", 128) // 2
        self.token_inputs = {"window": constant_input(radius, radius)}
        self.ropes = {
            "full_attention": self._rope("full_attention", "global_rope_theta", 160000.0),
            "sliding_attention": self._rope("sliding_attention", "local_rope_theta", 10000.0),
        }
        source.ignored.extend(["head.*", "decoder.*", "classifier.*"])

        body = source.root.find("", "model", holding="embeddings.tok_embeddings.weight")
        self.embedding = self.load_embedding(body / "embeddings.tok_embeddings", self.hidden)
        self.embedding_norm = self._norm(body / "embeddings.norm")
        kinds = self._layer_kinds()
        self.layers = [self._layer(body / "layers" / at, at, kind) for at, kind in enumerate(kinds)]
        self.final_norm = self._norm(body / "final_norm")

    def _layer_kinds(self) -> list[str]:
        settings = self.settings
        depth = settings.count("num_hidden_layers")
        period = settings.count("global_attn_every_n_layers", 3)
        usual = ["sliding_attention" if at % period else "full_attention" for at in range(depth)]
        kinds = settings.items("layer_types", str, usual)[:depth]
        if len(kinds) < depth or not set(kinds) <= self.ropes.keys():
            known = " or ".join(self.ropes)
            raise settings.error("layer_types", f"each of the {depth} layers must be {known}")
        return kinds

    def _rope(self, kind: str, older_key: str, usual_theta: float) -> Rope:
        settings = self.settings
        stated = settings.section("rope_parameters").section(kind)
        stated = settings.section("rope_scaling").with_defaults(stated.values)
        stated = stated.with_defaults({"rope_theta": settings.number(older_key, usual_theta)})
        return RopeSettings(settings, stated).build(self.spec.head_dim, self.source.max_model_len)

    def _norm(self, scope: Scope) -> LayerNorm:
        eps, bias = self.settings.number("norm_eps", 1e-5), self.settings.flag("norm_bias", False)
        return LayerNorm(scope, self.hidden, eps, bias)

    def _layer(self, scope: Scope, index: int, kind: str) -> Layer:
        settings, hidden = self.settings, self.hidden
        bias = settings.flag("attention_bias", False)
        attention = SelfAttention(
            self.spec,
            split_qkv((scope / "attn.Wqkv").linear(3 * hidden, hidden, bias), hidden, hidden),
            (scope / "attn.Wo").linear(hidden, hidden, bias),
            self.ropes[kind],
            causal=False,
            reach="window" if kind == "sliding_attention" else None,
        )
        inner, bias = settings.size("intermediate_size"), settings.flag("mlp_bias", False)
        gate, up = split_outputs((scope / "mlp.Wi").linear(2 * inner, hidden, bias), inner, inner)
        down = (scope / "mlp.Wo").linear(hidden, inner, bias)
        return Layer(
            self._norm(scope / "attn_norm") if index else lambda ops, x: x,
            attention,
            self._norm(scope / "mlp_norm"),
            GatedMLP(gate, up, down, settings.activation("hidden_activation", "gelu")),
        )

    def embed(self, ops: Ops) -> Tensor:
        return self.embedding_norm(ops, ops.embed(self.embedding))

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self.final_norm(ops, x)

    def classifier(self, labels: int, width: int) -> Sequence[Step]:
        root, settings = self.source.root, self.settings
        dense = (root / "head.dense").linear(width, width, settings.flag("classifier_bias", False))
        activation = settings.choice("classifier_activation", _HEAD_ACTIVATIONS, "gelu")
        norm = self._norm(root / "head.norm")
        return [
            Projection(dense, _HEAD_ACTIVATIONS[activation]),
            Normalising(norm.weight, norm.bias, norm.eps),
            Projection((root / "classifier").linear(labels, width, bias=True)),
        ]

    def token_classifier(self, labels: int, width: int) -> Sequence[Step]:
        return self.classifier(labels, width)
