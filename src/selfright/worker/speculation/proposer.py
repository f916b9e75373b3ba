"""What the step loop asks of a source of drafts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from selfright.worker.scheduling.cost_model import CostModel
from selfright.worker.scheduling.sequence import Chunk, Sequence

# Estimates are rough, so a draft must promise this much more than it costs.
MARGIN = 0.1


class Proposer(Protocol):
    def propose(self, chunks: list[Chunk], rows: int) -> list[tuple[Chunk, list[int]]]:
        """Drafts that are expected to pay, `rows` in all at most, for a step of one row a chunk."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended, for whatever reason."""

    def forget(self) -> None:
        """Drops all that is kept of sequences that have ended."""


def step_cost(cost_model: CostModel, chunks: list[Chunk]) -> Callable[[int], float]:
    """The relative time of a step for these chunks, by its number of rows."""
    context = sum(chunk.start for chunk in chunks)
    return lambda rows: cost_model.relative_cost(rows, len(chunks), context)


def room_for_drafts(sequence: Sequence) -> int:
    """A step yields one token more than the drafts that it accepts."""
    return sequence.max_length - len(sequence.tokens) - 1
