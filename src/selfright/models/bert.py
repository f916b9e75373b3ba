"""BERT, RoBERTa and XLM-R: encoders, for embeddings, classification and reranking."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from selfright.models.blocks import MLP, FeedForward, Layer, LayerNorm, PostNormLayer, SelfAttention
from selfright.models.interface import StepTokens
from selfright.models.pooling.head import Projection, Step
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import Transformer, even_heads
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Matrix


class Names(NamedTuple):
    """Of the modules in the body, and from `query` on in a layer."""

    embedding_norm: str = "embeddings.LayerNorm"
    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


@dataclass(frozen=True)
class _TypeEmbeddings:
    """Each token's type. Where a text spells RoBERTa's pad token, it corrects the positions too."""

    width: int
    types: Matrix | None
    positions: Matrix | None
    padding: int | None  # this token's position is its id, and it is not counted

    def __call__(self, tokens: StepTokens) -> Floats:
        """An encoder's step holds whole sequences."""
        # RoBERTa has one type, whatever its tokenizer marks.
        rows = self._type_table.take(tokens.types, axis=0, mode="clip")
        if self.padding is not None and self.padding in tokens.ids:
            for start, stop in pairwise(tokens.row_starts.tolist()):
                counted = tokens.ids[start:stop] != self.padding
                right = self.padding + np.cumsum(counted) * counted
                added = self.padding + np.arange(1, stop - start + 1)
                rows[start:stop] += self._position_table[right] - self._position_table[added]
        return rows

    @cached_property
    def _type_table(self) -> Floats:
        return self.types.decode() if self.types else np.zeros((1, self.width), np.float32)

    @cached_property
    def _position_table(self) -> Floats:
        assert self.positions is not None
        return self.positions.decode()


class Bert(Transformer):
    architectures: ClassVar[Sequence[str]] = ("BertModel", "BertForMaskedLM")
    model_types: ClassVar[Sequence[str]] = ("bert",)
    causal = False
    body_names: ClassVar[Sequence[str]] = ("", "bert")
    names: ClassVar[Names] = Names()
    spellings: ClassVar[Mapping[str, str]] = {}  # its own names for BERT's keys
    position_kind: ClassVar[str] = "absolute"
    usual_types: ClassVar[int] = 2

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        settings.only("position_embedding_type", self.position_kind)
        settings.only("is_decoder", False)
        self.hidden = hidden = settings.size(self.key("hidden_size"))
        self.inner = settings.size(self.key("intermediate_size"))
        self.eps = settings.number(self.key("layer_norm_eps"), 1e-12)
        self.spec = even_heads(settings, hidden, self.key("num_attention_heads"))
        # Stored counters, and heads that only training used.
        source.ignored.extend(["*embeddings.position_ids", "*embeddings.token_type_ids"])
        source.ignored.extend(["*pooler.dense.*", "cls.*", "lm_head.*", "*classifier.*", "vocab_*"])

        self.body = source.root.find(*self.body_names, holding="embeddings.word_embeddings.weight")
        tables = self.body / "embeddings"
        self.embedding = self.load_embedding(tables / "word_embeddings", hidden)
        self.offset, self.positions, types = self.first_position(settings), None, None
        if self.position_kind == "absolute":
            scope = tables / "position_embeddings"
            self.positions = self.load_positions(scope, hidden, self.offset)
        if count := settings.count("type_vocab_size", self.usual_types, least=0):
            types = (tables / "token_type_embeddings.weight").matrix(count, hidden)
        if types or self.offset:
            padding = self.offset - 1 if self.offset else None
            self.token_inputs = {"types": _TypeEmbeddings(hidden, types, self.positions, padding)}
        self.embedding_norm = LayerNorm(self.body / self.names.embedding_norm, hidden, self.eps)
        depth = settings.count(self.key("num_hidden_layers"))
        self.layers = [self.layer(self.body / self.names.layers / index) for index in range(depth)]

    def key(self, usual: str) -> str:
        """Where a config has both spellings, the family's own counts."""
        own = self.spellings.get(usual, usual)
        return usual if self.settings.has(usual) and not self.settings.has(own) else own

    @classmethod
    def first_position(cls, settings: Settings) -> int:
        return 0

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        return settings.size("max_position_embeddings") - cls.first_position(settings)

    def layer(self, scope: Scope) -> Layer:
        return PostNormLayer(
            LayerNorm(scope / self.names.attention_norm, self.hidden, self.eps),
            self.attention(scope),
            LayerNorm(scope / self.names.mlp_norm, self.hidden, self.eps),
            self.mlp(scope),
        )

    def attention(self, layer: Scope) -> SelfAttention:
        hidden, names = self.hidden, self.names
        qkv = [
            (layer / names.query).linear(hidden, hidden, bias=True),
            (layer / names.key).linear(hidden, hidden, bias=True),
            (layer / names.value).linear(hidden, hidden, bias=True, role="values"),
        ]
        output = (layer / names.output).linear(hidden, hidden, bias=True)
        return SelfAttention(self.spec, qkv, output, causal=False)

    def mlp(self, layer: Scope) -> FeedForward:
        return MLP(
            (layer / self.names.up).linear(self.inner, self.hidden, bias=True),
            (layer / self.names.down).linear(self.hidden, self.inner, bias=True),
            self.settings.activation(self.key("hidden_act"), "gelu"),
        )

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding)
        if self.token_inputs:
            x = ops.add(x, ops.input("types", self.hidden))
        if self.positions:
            x = ops.add(x, ops.embed_positions(self.positions, self.offset))
        return self.embedding_norm(ops, x)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return x

    def classifier(self, labels: int, width: int) -> Sequence[Step]:
        inner, activation, outer = self.classifier_parts()
        return [
            Projection(inner.linear(width, width, bias=True), activation),
            Projection(outer.linear(labels, width, bias=True)),
        ]

    def classifier_parts(self) -> tuple[Scope, str, Scope]:
        return self.body / "pooler.dense", "Tanh", self.source.root / "classifier"


class Roberta(Bert):
    architectures: ClassVar[Sequence[str]] = (
        "RobertaModel",
        "RobertaForMaskedLM",
        "XLMRobertaModel",
        "XLMRobertaForMaskedLM",
    )
    model_types: ClassVar[Sequence[str]] = ("roberta", "xlm-roberta")
    body_names: ClassVar[Sequence[str]] = ("", "roberta")

    @classmethod
    def first_position(cls, settings: Settings) -> int:
        """Positions are counted from just after the padding token's id."""
        first = settings.count("pad_token_id", 1, least=0) + 1
        if first >= settings.size("max_position_embeddings"):
            raise settings.error("max_position_embeddings", f"positions start at {first}")
        return first

    def classifier_parts(self) -> tuple[Scope, str, Scope]:
        scope = self.source.root / "classifier"
        return scope / "dense", "Tanh", scope / "out_proj"
