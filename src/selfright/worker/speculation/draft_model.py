"""Drafts written by a smaller model with the same tokenizer."""

from __future__ import annotations

from dataclasses import dataclass, field

from selfright.backends.interface import Draw
from selfright.cache.allocation import Allocation
from selfright.cache.keys import PageKeys
from selfright.cache.manager import Cache
from selfright.worker.execution.batch import BatchBuilder
from selfright.worker.execution.recording import Recording
from selfright.worker.sampling.rules import plain_draw, uniform
from selfright.worker.scheduling.cost_model import CostModel
from selfright.worker.scheduling.sequence import Chunk, Sequence
from selfright.worker.speculation.proposer import MARGIN, room_for_drafts, step_cost

_PRIOR = 0.8
_CATCH_UP_ROWS = 128  # in one step, so that reading a long prompt stalls no stream


@dataclass(eq=False)
class _DraftSequence:
    """A sequence as the draft model has seen it, which may be well behind."""

    sequence: Sequence
    allocation: Allocation
    chance: float = _PRIOR  # that a draft is right, given those before it
    drafts: list[int] = field(default_factory=list)
    drafted_at: int = 0

    def learn(self) -> None:
        if not self.drafts:  # drift back to the prior, so that the sequence is tried again
            self.chance += (_PRIOR - self.chance) * 0.01
        for draft, token in zip(self.drafts, self.sequence.tokens[self.drafted_at :], strict=False):
            self.chance += ((draft == token) - self.chance) * 0.1
            if draft != token:
                break
        self.drafts, self.drafted_at = [], len(self.sequence.tokens)


class DraftModelProposer:
    """It has a cache of its own, and runs only in steps where its drafts are expected to pay."""

    def __init__(
        self, draft: Recording, cache: Cache, target: Recording, cost_model: CostModel, most: int
    ) -> None:
        self._draft = draft
        self._cache = cache
        self._cost_model = cost_model
        self._most = most
        self._rows = min(draft.limits.rows, _CATCH_UP_ROWS)
        self._vocab_size = min(draft.model.vocab_size, target.model.vocab_size)
        # Reading the weights is what a small step spends its time on.
        self._cost = (
            draft.backend.footprint().weight_bytes / target.backend.footprint().weight_bytes
        )
        self._sequences: dict[int, _DraftSequence] = {}

    def propose(self, chunks: list[Chunk], rows: int) -> list[tuple[Chunk, list[int]]]:
        present = {chunk.sequence.arrival for chunk in chunks}
        for absent in self._sequences.keys() - present:  # preempted: its pages are needed here too
            self.release(self._sequences[absent].sequence)
        for drafted in self._sequences.values():
            drafted.learn()
        chances = [drafted.chance for drafted in self._sequences.values()]
        chances += [_PRIOR] * (len(chunks) - len(chances))
        depth = self._best_depth(sum(chances) / len(chances), chunks, rows // len(chunks))
        if not depth:
            return []
        sequences = {chunk: found for chunk in chunks if (found := self._track(chunk.sequence))}
        self._write(list(sequences.values()), depth)
        return [(chunk, drafted.drafts) for chunk, drafted in sequences.items() if drafted.drafts]

    def release(self, sequence: Sequence) -> None:
        if drafted := self._sequences.pop(sequence.arrival, None):
            self._cache.release(drafted.allocation)

    def forget(self) -> None:
        self._cache.forget_prefixes()

    def _best_depth(self, chance: float, chunks: list[Chunk], most: int) -> int:
        cost_of = step_cost(self._cost_model, chunks)
        plain = cost_of(len(chunks))
        best, best_speed, tokens = 0, (1 + MARGIN) / plain, 1.0
        for depth in range(1, min(most, self._most) + 1):
            tokens += chance**depth
            cost = cost_of(len(chunks) * (depth + 1)) + depth * self._cost * plain
            if tokens / cost > best_speed:
                best, best_speed = depth, tokens / cost
        return best

    def _track(self, sequence: Sequence) -> _DraftSequence | None:
        length = len(sequence.tokens)
        if sequence.spec.images or length + self._most > self._draft.context:
            return None
        if sequence.arrival not in self._sequences:
            keys = PageKeys(sequence.tokens, self._cache.page_size, sequence.spec.cache_salt)
            allocation = self._cache.acquire(keys, self._cache.match(keys, length - 1), length)
            if allocation is None:
                return None
            self._sequences[sequence.arrival] = _DraftSequence(
                sequence, allocation, drafted_at=length
            )
        return self._sequences[sequence.arrival]

    def _write(self, sequences: list[_DraftSequence], depth: int) -> None:
        """One run reads the tokens that are new and gives the first drafts; each further run adds
        one. Only known tokens are committed, so a rejected draft needs no undoing.
        """
        builder, rows = BatchBuilder(self._draft.model.token_inputs), self._rows
        stops: dict[_DraftSequence, int] = {}
        depths: dict[_DraftSequence, int] = {}
        for drafted in sequences:
            allocation, tokens = drafted.allocation, drafted.sequence.tokens
            start, stop = allocation.computed, min(len(tokens), allocation.computed + rows)
            if stop == start or not self._cache.reserve(allocation, stop):
                continue
            wanted = min(depth, room_for_drafts(drafted.sequence)) if stop == len(tokens) else 0
            if wanted:
                depths[drafted] = 1 + self._cache.reserve_drafts(allocation, stop, wanted - 1)
            known = [token if token < self._vocab_size else 0 for token in tokens[start:stop]]
            builder.add(allocation, start, known, stop - 1, outputs=bool(wanted))
            stops[drafted] = stop
            rows -= stop - start

        writing = list(depths)
        while builder.tokens:
            self._draft.program.run(builder.build())
            draws = [self._draw(drafted, row) for row, drafted in enumerate(writing)]
            builder, going_on = BatchBuilder(self._draft.model.token_inputs), []
            for drafted, drawn in zip(writing, self._draft.program.sample(draws), strict=True):
                if drawn.token < 0:
                    continue
                drafted.drafts.append(drawn.token)
                if len(drafted.drafts) < depths[drafted]:
                    position = stops[drafted] + len(drafted.drafts) - 1
                    builder.add(drafted.allocation, position, [drawn.token], position, outputs=1)
                    going_on.append(drafted)
            writing = going_on
        for drafted, stop in stops.items():
            self._cache.commit(drafted.allocation, stop)

    def _draw(self, drafted: _DraftSequence, row: int) -> Draw:
        """With the model's own random number, so that close distributions give the same token."""
        sequence, sampling = drafted.sequence, drafted.sequence.spec.sampling
        position = sequence.output_length + len(drafted.drafts)
        draw = plain_draw(sampling, self._vocab_size)
        draw.row, draw.uniform = row, uniform(sampling.seed, sequence.choice, position)
        return draw
