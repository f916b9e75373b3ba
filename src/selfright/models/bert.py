"""BERT, RoBERTa and XLM-R: encoders, for embeddings, classification and reranking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np

from selfright.models.blocks import MLP, Layer, LayerNorm, PostNormLayer, SelfAttention
from selfright.models.interface import StepTokens
from selfright.models.pooling.head import Projection
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import Transformer, even_heads
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Matrix


@dataclass(frozen=True)
class _TypeEmbeddings:
    """Each token's type. Where a text spells RoBERTa's pad token, it corrects the positions too."""

    types: Matrix
    positions: Matrix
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
        return self.types.decode()

    @cached_property
    def _position_table(self) -> Floats:
        return self.positions.decode()


class Bert(Transformer):
    architectures: ClassVar[Sequence[str]] = ("BertModel", "BertForMaskedLM")
    model_types: ClassVar[Sequence[str]] = ("bert",)
    causal = False
    body_name = "bert"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        settings.only("position_embedding_type", "absolute")
        settings.only("is_decoder", False)
        self.hidden = hidden = settings.size("hidden_size")
        self.eps = settings.number("layer_norm_eps", 1e-12)
        # Stored counters, and heads that only training used.
        source.ignored.extend(["*embeddings.position_ids", "*embeddings.token_type_ids"])
        source.ignored.extend(["*pooler.dense.*", "cls.*", "lm_head.*", "classifier.*"])

        self.body = source.root.find(
            "", self.body_name, holding="embeddings.word_embeddings.weight"
        )
        tables = self.body / "embeddings"
        self.embedding = self.load_embedding(tables / "word_embeddings", hidden)
        self.offset = self.first_position(settings)
        self.positions = self.load_positions(tables / "position_embeddings", hidden, self.offset)
        types = settings.count("type_vocab_size", 2)
        table = (tables / "token_type_embeddings.weight").matrix(types, hidden)
        padding = self.offset - 1 if self.offset else None
        self.token_inputs = {"types": _TypeEmbeddings(table, self.positions, padding)}
        self.embedding_norm = LayerNorm(tables / "LayerNorm", hidden, self.eps)
        depth = settings.count("num_hidden_layers")
        self.layers = [self.layer(self.body / "encoder.layer" / index) for index in range(depth)]

    @classmethod
    def first_position(cls, settings: Settings) -> int:
        return 0

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        return settings.size("max_position_embeddings") - cls.first_position(settings)

    def layer(self, scope: Scope) -> Layer:
        settings, hidden = self.settings, self.hidden
        inner = settings.size("intermediate_size")
        own = scope / "attention.self"
        return PostNormLayer(
            LayerNorm(scope / "attention.output.LayerNorm", hidden, self.eps),
            SelfAttention(
                even_heads(settings, hidden, "num_attention_heads"),
                [
                    (own / "query").linear(hidden, hidden, bias=True),
                    (own / "key").linear(hidden, hidden, bias=True),
                    (own / "value").linear(hidden, hidden, bias=True, role="values"),
                ],
                (scope / "attention.output.dense").linear(hidden, hidden, bias=True),
                causal=False,
            ),
            LayerNorm(scope / "output.LayerNorm", hidden, self.eps),
            MLP(
                (scope / "intermediate.dense").linear(inner, hidden, bias=True),
                (scope / "output.dense").linear(hidden, inner, bias=True),
                settings.activation("hidden_act", "gelu"),
            ),
        )

    def embed(self, ops: Ops) -> Tensor:
        x = ops.add(ops.embed(self.embedding), ops.input("types", self.hidden))
        x = ops.add(x, ops.embed_positions(self.positions, self.offset))
        return self.embedding_norm(ops, x)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return x

    def classifier(self, labels: int, width: int) -> list[Projection]:
        inner, outer = self.classifier_scopes()
        return [
            Projection(inner.linear(width, width, bias=True), "Tanh"),
            Projection(outer.linear(labels, width, bias=True)),
        ]

    def classifier_scopes(self) -> tuple[Scope, Scope]:
        return self.body / "pooler.dense", self.source.root / "classifier"


class Roberta(Bert):
    architectures = (
        "RobertaModel",
        "RobertaForMaskedLM",
        "XLMRobertaModel",
        "XLMRobertaForMaskedLM",
    )
    model_types = ("roberta", "xlm-roberta")
    body_name = "roberta"

    @classmethod
    def first_position(cls, settings: Settings) -> int:
        """Positions are counted from just after the padding token's id."""
        first = settings.count("pad_token_id", 1, least=0) + 1
        if first >= settings.size("max_position_embeddings"):
            raise settings.error("max_position_embeddings", f"positions start at {first}")
        return first

    def classifier_scopes(self) -> tuple[Scope, Scope]:
        scope = self.source.root / "classifier"
        return scope / "dense", scope / "out_proj"
