"""Embeddings under an adapter that changes them. A batch supplies these rows, as for an image."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from selfright.backends.interface import Batch
from selfright.models.interface import Model
from selfright.ops import record
from selfright.ops.matrices import Floats, LowRank, Matrix
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint


class EmbeddingTable:
    """Its rows come from the checkpoint's file, since a rank holds only a part of it, or none."""

    def __init__(self, model: Model, checkpoint: Checkpoint) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._times = self._file_times()

    @property
    def matrix(self) -> Matrix:
        return self._lookup[0]

    def adapted(self, tokens: Sequence[int], update: LowRank) -> Floats:
        if self._file_times() != self._times:
            raise CheckpointError(
                f"The weights in {self._checkpoint.path} have changed since the engine started, "
                "and this adapter needs their embeddings. Restart the engine."
            )
        table, scale = self._lookup
        distinct, places = np.unique(tokens, return_inverse=True)
        rows = np.concatenate([table.decode(token, token + 1) for token in distinct.tolist()])
        # Not a matrix product, whose sums would depend on how many rows there are.
        for shares, direction in zip(update.up[distinct].T, update.down, strict=True):
            rows += shares[:, None] * direction
        return rows[places] * np.float32(scale)

    @cached_property
    def _lookup(self) -> tuple[Matrix, float]:
        calls = [call for call in record(self._model.forward).calls if call.name == "embed"]
        if len(calls) != 1:
            raise CheckpointError("This model has no one embedding table for an adapter to change.")
        return calls[0].arguments["table"], calls[0].arguments["scale"]

    def _file_times(self) -> list[int | None]:
        files = self._checkpoint.files
        return [file.stat().st_mtime_ns if file.exists() else None for file in files]


def supply(batch: Batch, by_sequence: dict[int, Floats]) -> None:
    """All the rows of these sequences, but for those that an image has already."""
    rows = np.concatenate([np.arange(*batch.row_starts[at : at + 2]) for at in by_sequence])
    values = np.concatenate(list(by_sequence.values()))
    if batch.embedded_rows is not None and batch.embeddings is not None:
        free = ~np.isin(rows, batch.embedded_rows)
        rows = np.concatenate([batch.embedded_rows, rows[free]])
        values = np.concatenate([batch.embeddings, values[free]])
    batch.embedded_rows, batch.embeddings = rows.astype(np.int32), values
