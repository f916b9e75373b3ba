"""Drafts written by a smaller model with the same tokenizer."""

from __future__ import annotations

from dataclasses import dataclass, field

from selfright.backends.interface import Draw
from selfright.cache.holding import Holding
from selfright.cache.keys import PageKeys
from selfright.cache.manager import Cache
from selfright.worker.execution.batch import BatchBuilder
from selfright.worker.execution.recording import Recording
from selfright.worker.sampling.rules import uniform
from selfright.worker.scheduling.pace import Pace
from selfright.worker.scheduling.sequence import Chunk, Sequence
from selfright.worker.speculation.proposer import MARGIN, room_for_drafts, step_cost

_PRIOR = 0.8
_CATCH_UP_ROWS = 128  # in one step, so that reading a long prompt stalls no stream


@dataclass(eq=False)
class _Shadow:
    """A sequence as the draft model has seen it, which may be well behind."""

    sequence: Sequence
    holding: Holding
    chance: float = _PRIOR  # that a draft is right, given those before it
    drafts: list[int] = field(default_factory=list)
    drafted_at: int = 0

    def learn(self) -> None:
        if not self.drafts:  # doubt fades, so that a sequence is tried again now and then
            self.chance += (_PRIOR - self.chance) * 0.01
        for draft, token in zip(self.drafts, self.sequence.tokens[self.drafted_at :], strict=False):
            self.chance += ((draft == token) - self.chance) * 0.1
            if draft != token:
                break
        self.drafts, self.drafted_at = [], len(self.sequence.tokens)


class DraftModelProposer:
    """It has a cache of its own, and runs only in steps where its drafts are expected to pay."""

    def __init__(
        self, draft: Recording, cache: Cache, target: Recording, pace: Pace, most: int
    ) -> None:
        self._draft = draft
        self._cache = cache
        self._pace = pace
        self._most = most
        self._rows = min(draft.limits.rows, _CATCH_UP_ROWS)
        self._vocab_size = min(draft.model.vocab_size, target.model.vocab_size)
        # Reading the weights is what a small step spends its time on.
        self._cost = (
            draft.backend.footprint().weight_bytes / target.backend.footprint().weight_bytes
        )
        self._shadows: dict[int, _Shadow] = {}

    def propose(self, chunks: list[Chunk], rows: int) -> list[tuple[Chunk, list[int]]]:
        present = {chunk.sequence.arrival for chunk in chunks}
        for absent in self._shadows.keys() - present:  # preempted: its pages are needed here too
            self.release(self._shadows[absent].sequence)
        for shadow in self._shadows.values():
            shadow.learn()
        chances = [shadow.chance for shadow in self._shadows.values()]
        chances += [_PRIOR] * (len(chunks) - len(chances))
        depth = self._best_depth(sum(chances) / len(chances), chunks, rows // len(chunks))
        if not depth:
            return []
        shadows = {chunk: found for chunk in chunks if (found := self._shadow(chunk.sequence))}
        self._write(list(shadows.values()), depth)
        return [(chunk, shadow.drafts) for chunk, shadow in shadows.items() if shadow.drafts]

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence.arrival, None):
            self._cache.release(shadow.holding)

    def forget(self) -> None:
        self._cache.forget_prefixes()

    def _best_depth(self, chance: float, chunks: list[Chunk], most: int) -> int:
        cost_of = step_cost(self._pace, chunks)
        plain = cost_of(len(chunks))
        best, best_speed, tokens = 0, (1 + MARGIN) / plain, 1.0
        for depth in range(1, min(most, self._most) + 1):
            tokens += chance**depth
            cost = cost_of(len(chunks) * (depth + 1)) + depth * self._cost * plain
            if tokens / cost > best_speed:
                best, best_speed = depth, tokens / cost
        return best

    def _shadow(self, sequence: Sequence) -> _Shadow | None:
        length = len(sequence.tokens)
        if sequence.spec.images or length + self._most > self._draft.context:
            return None
        if sequence.arrival not in self._shadows:
            keys = PageKeys(sequence.tokens, self._cache.page_size, sequence.spec.cache_salt)
            holding = self._cache.acquire(keys, self._cache.match(keys, length - 1), length)
            if holding is None:
                return None
            self._shadows[sequence.arrival] = _Shadow(sequence, holding, drafted_at=length)
        return self._shadows[sequence.arrival]

    def _write(self, shadows: list[_Shadow], depth: int) -> None:
        """One run reads the tokens that are new and gives the first drafts; each further run adds
        one. Only known tokens are committed, so a rejected draft needs no undoing.
        """
        builder, rows = BatchBuilder(), self._rows
        stops: dict[_Shadow, int] = {}
        depths: dict[_Shadow, int] = {}
        for shadow in shadows:
            holding, tokens = shadow.holding, shadow.sequence.tokens
            start, stop = holding.computed, min(len(tokens), holding.computed + rows)
            if stop == start or not self._cache.reserve(holding, stop):
                continue
            wanted = min(depth, room_for_drafts(shadow.sequence)) if stop == len(tokens) else 0
            if wanted:
                depths[shadow] = 1 + self._cache.reserve_drafts(holding, stop, wanted - 1)
            known = [token if token < self._vocab_size else 0 for token in tokens[start:stop]]
            builder.add(holding, start, known, stop - 1, outputs=bool(wanted))
            stops[shadow] = stop
            rows -= stop - start

        writing = list(depths)
        while builder.tokens:
            self._draft.program.run(builder.build())
            draws = [self._draw(shadow, row) for row, shadow in enumerate(writing)]
            builder, going_on = BatchBuilder(), []
            for shadow, drawn in zip(writing, self._draft.program.sample(draws), strict=True):
                if drawn.token < 0:
                    continue
                shadow.drafts.append(drawn.token)
                if len(shadow.drafts) < depths[shadow]:
                    position = stops[shadow] + len(shadow.drafts) - 1
                    builder.add(shadow.holding, position, [drawn.token], position, outputs=1)
                    going_on.append(shadow)
            writing = going_on
        for shadow, stop in stops.items():
            self._cache.commit(shadow.holding, stop)

    def _draw(self, shadow: _Shadow, row: int) -> Draw:
        """With the model's own random number, so that close distributions give the same token."""
        sequence, sampling = shadow.sequence, shadow.sequence.spec.sampling
        position = sequence.output_length + len(shadow.drafts)
        return Draw(
            row,
            min(sampling.vocab_limit, self._vocab_size),
            uniform(sampling.seed, sequence.choice, position),
            sampling.temperature,
            min(max(sampling.top_k, 0), self._vocab_size),
            sampling.top_p,
            sampling.min_p,
        )
