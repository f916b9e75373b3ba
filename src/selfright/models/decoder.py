"""What every family shares: embeddings, a stack of layers and an output head."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from selfright.errors import ConfigError
from selfright.matrices import Linear, Matrix
from selfright.models.blocks import Layer, run_layers
from selfright.models.interface import VisionTower
from selfright.models.settings import Settings, text_settings
from selfright.models.source import Scope, Source
from selfright.ops import Attention, Ops, Tensor


class Decoder(ABC):
    # Values for the keys that the family's published configs leave out.
    defaults: ClassVar[Mapping[str, Any]] = {}

    layers: Sequence[Layer]
    head: Linear
    vision: VisionTower | None = None

    def __init__(self, source: Source) -> None:
        self.source = source
        self.settings = text_settings(source.checkpoint.config, self.defaults)
        self.vocab_size = self.settings.size("vocab_size")

    @abstractmethod
    def embed(self, ops: Ops) -> Tensor:
        """The first layer's input."""

    @abstractmethod
    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        """From the last layer's result to the head's input."""

    def forward(self, ops: Ops) -> Tensor:
        x = run_layers(ops, self.embed(ops), self.layers, select_outputs=True)
        return ops.linear(self.finish(ops, x), self.head)

    def load_embedding(self, scope: Scope, width: int) -> Matrix:
        return (scope / "weight").matrix(self.vocab_size, width, min_bits=8)

    def load_positions(self, scope: Scope, width: int, key: str, offset: int = 0) -> Matrix:
        """A learned table, which unlike rope has nothing to say past its last row."""
        length = self.settings.size(key)
        if self.source.max_model_len > length:
            raise ConfigError(
                f"--max-model-len is {self.source.max_model_len}, but this model has learned only "
                f"{length} positions ({key} in config.json). Ask for {length} or fewer."
            )
        return (scope / "weight").matrix(length + offset, width, min_bits=None)

    def load_head(self, scope: Scope, embedding: Matrix) -> Linear:
        key = "tie_word_embeddings"
        tied = Settings(self.source.checkpoint.config).flag(key, self.settings.flag(key, False))
        if tied and not (scope / "weight").exists():
            return Linear(embedding)
        head = (scope / "weight").matrix(embedding.outputs, embedding.inputs, min_bits=8)
        # Some fine-tunes train the head apart and leave the flag set.
        return Linear(embedding if tied and _look_equal(head, embedding) else head)


def even_heads(settings: Settings, hidden: int, heads_key: str) -> Attention:
    """Heads that share the hidden width evenly, each with its own keys and values."""
    heads = settings.count(heads_key)
    if hidden % heads:
        raise settings.error(heads_key, f"it must divide the hidden size, {hidden}")
    return Attention(heads, heads, hidden // heads, (hidden // heads) ** -0.5)


def _look_equal(a: Matrix, b: Matrix) -> bool:
    """Compares a spread of rows: training a head moves all of its rows, at every step."""
    rows = np.linspace(0, a.outputs - 1, 8, dtype=int).tolist()
    return all(np.array_equal(a.decode(row, row + 1), b.decode(row, row + 1)) for row in rows)
