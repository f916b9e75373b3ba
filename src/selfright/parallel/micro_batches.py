"""Cuts a step into micro-batches, so that a stage works on one while the next has the one before.

Only the last run's results can be read. So the rows that yield any go last, and the others are made
of the rows before them: those of prompts. How rows are batched changes no bit.
"""

from __future__ import annotations

import numpy as np

from selfright.backends.interface import Batch
from selfright.ops.matrices import Ints

_LEAST_ROWS = 64  # each micro-batch reads every weight again
_MOST_FOR_EACH_STAGE = 4  # the stages then work for four fifths of the step, or more


def micro_batches(batch: Batch, stages: int) -> list[Batch]:
    """For a causal model whose results are all of the batch's `outputs`."""
    total = len(batch.tokens)
    count = min(total // _LEAST_ROWS, _MOST_FOR_EACH_STAGE * stages)
    # A state would need a slot at each cut, and an image's rows may have to share a run.
    others = (batch.state_in, batch.rope_positions, batch.embedded_rows, batch.encoder_pages)
    if stages == 1 or count < 2 or batch.inputs or any(each is not None for each in others):
        return [batch]
    rows, size = np.arange(total, dtype=np.int32), total // count
    sequence_of = np.repeat(rows[: len(batch.computed)], np.diff(batch.row_starts))
    first_kept = batch.row_starts[1:] - 1
    np.minimum.at(first_kept, sequence_of[batch.outputs], batch.outputs)
    early = rows[rows < first_kept[sequence_of]]
    leading = early[: min(count - 1, len(early) // size) * size].reshape(-1, size)
    last = np.setdiff1d(rows, leading)
    outputs = np.searchsorted(last, batch.outputs).astype(np.int32)
    return [
        *(_part(batch, each, sequence_of, outputs[:0]) for each in leading),
        _part(batch, last, sequence_of, outputs),
    ]


def _part(batch: Batch, rows: Ints, sequence_of: Ints, outputs: Ints) -> Batch:
    """`rows` ascend, and are consecutive within each sequence."""
    sequences, starts = np.unique(sequence_of[rows], return_index=True)
    tables = batch.pages.reshape(-1, len(batch.computed), batch.pages.shape[1])
    return Batch(
        batch.tokens[rows],
        np.append(starts, len(rows)).astype(np.int32),
        batch.computed[sequences] + rows[starts] - batch.row_starts[sequences],
        np.concatenate(tables[:, sequences]),
        outputs,
        adapters=None if batch.adapters is None else batch.adapters[sequences],
    )
