"""Finds where in a sound each token was spoken, from the attention heads that follow it."""

from __future__ import annotations

import numpy as np

from selfright.backends.interface import Batch, Program
from selfright.models.encoder_decoder import EncoderDecoder, head_name
from selfright.ops.matrices import Floats
from selfright.protocol.messages import Update
from selfright.worker.execution.batch import page_rows
from selfright.worker.execution.encoder import Encoder
from selfright.worker.execution.sampler import fail
from selfright.worker.scheduling.sequence import Chunk, Sequence

_MEDIAN_WIDTH = 7


class Aligner:
    """A sequence that asks for it keeps the queries of each row that gave a token."""

    def __init__(self, model: EncoderDecoder, decoder: Program, scorer: Program) -> None:
        self._names = [head_name(*head) for head in model.alignment_heads]
        self._limits = model.limits
        self._decoder = decoder
        self._scorer = scorer

    def read(self, chunks: list[Chunk], updates: list[Update]) -> None:
        """Call it once the step's new tokens are in the sequences."""
        row = 0
        for chunk, update in zip(chunks, updates, strict=True):
            if chunk.sequence.queries is not None and not update.fault:
                try:
                    self._read(chunk, chunk.sequence.queries, row, update)
                except Exception as error:
                    fail(update, error)
            row += chunk.outputs

    def _read(self, chunk: Chunk, kept: list[Floats], first_row: int, update: Update) -> None:
        sequence = chunk.sequence
        skipped = sequence.prompt_length - 1 + len(kept) - chunk.first_output
        count = min(chunk.outputs - skipped, sequence.output_length - len(kept))
        if count > 0:
            rows = slice(first_row + skipped, first_row + skipped + count)
            kept.extend(np.stack([self._decoder.result(name)[rows] for name in self._names], 1))
        if update.finish:
            update.starts = self._starts(sequence, np.stack(kept, 1))

    def _starts(self, sequence: Sequence, queries: Floats) -> list[int]:
        """`queries` is [heads, tokens, width]. The opening's tokens start at 0."""
        given, rules = sequence.spec.encoder_input, sequence.spec.sampling.speech
        assert given is not None and rules is not None
        opening = min(len(rules.opening), queries.shape[1])
        if not (rows := queries.shape[1] - opening):
            return [0] * opening
        batch = Batch(
            tokens=np.zeros(rows, np.int32),
            row_starts=np.array([0, rows], np.int32),
            computed=np.zeros(1, np.int32),
            pages=page_rows([sequence.allocation]),
            outputs=np.zeros(0, np.int32),
            inputs=dict(zip(self._names, queries[:, opening:].copy(), strict=True)),
        )
        Encoder.place(batch, [sequence])
        self._scorer.run(batch)
        heard = max(len(given.samples) // 4 * self._limits.length // self._limits.samples, 1)
        heads = [_evened(self._scorer.result(name), heard) for name in self._names]
        return [0] * opening + best_path(np.mean(heads, axis=0))


def _evened(scores: Floats, heard: int) -> Floats:
    """[tokens, heard]: how far each token stands out at each moment, smoothed over time."""
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights = (weights / weights.sum(axis=1, keepdims=True))[:, :heard]
    weights = (weights - weights.mean(axis=0)) / np.maximum(weights.std(axis=0), 1e-30)
    padded = np.pad(weights, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), "reflect")
    # A sorting network over whole arrays is ten times as fast as sorting each window.
    shifted = [padded[:, shift : shift + heard] for shift in range(_MEDIAN_WIDTH)]
    for turn in range(_MEDIAN_WIDTH):
        for at in range(turn % 2, _MEDIAN_WIDTH - 1, 2):
            pair = shifted[at : at + 2]
            shifted[at : at + 2] = np.minimum(*pair), np.maximum(*pair)
    return shifted[_MEDIAN_WIDTH // 2]


def best_path(gains: Floats) -> list[int]:
    """Dynamic time warping: where the best path from corner to corner enters each row.

    A step goes right, down, or both.
    """
    sums = np.cumsum(gains, axis=1, dtype=np.float64)
    best, entries, diagonals = sums[0], [], []  # best[j]: of the paths that end at this row's j
    columns = np.arange(gains.shape[1])
    for row in range(1, len(gains)):
        left = np.concatenate([[-np.inf], best[:-1]])
        entering = np.maximum(best, left) + gains[row] - sums[row]
        so_far = np.maximum.accumulate(entering)
        entries.append(np.maximum.accumulate(np.where(entering == so_far, columns, 0)))
        diagonals.append(left > best)
        best = so_far + sums[row]
    starts, column = [], gains.shape[1] - 1
    for entry, diagonal in zip(reversed(entries), reversed(diagonals), strict=True):
        starts.append(int(entry[column]))
        column = starts[-1] - int(diagonal[starts[-1]])
    return [0, *reversed(starts)]
