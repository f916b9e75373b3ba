"""Chooses each step's rows. It deals in integers only, and never asks which model it serves."""

from __future__ import annotations

import bisect
import heapq
import math
from typing import NamedTuple

from selfright.cache.allocation import Allocation
from selfright.cache.keys import PageKeys
from selfright.cache.manager import Cache, Match
from selfright.protocol.messages import Stats
from selfright.worker.scheduling.adapters import NO_ADAPTER, AdapterSlots, identity
from selfright.worker.scheduling.cost_model import Budget, CostModel
from selfright.worker.scheduling.sequence import Chunk, Sequence

_Rank = tuple[bool, int, int]
_LIVE_STEPS_IN_A_ROW = 100


class StepLimits(NamedTuple):
    """sequences <= outputs <= rows, so every running sequence can have a row in every step."""

    sequences: int
    outputs: int
    rows: int
    adapters: int = 0  # in use at once
    whole: bool = False  # an encoder: each sequence runs in one piece


class Scheduler:
    """Sequences rank by (priority, arrival). They are admitted from the best and preempted from
    the worst, and any one fits the cache alone: so the best always finishes, and none starves.

    Background sequences rank after all others. They share no step with live ones, and get only
    those that no live one needs, and one in a hundred of the rest.
    """

    def __init__(
        self, cache: Cache, limits: StepLimits, cost_model: CostModel, by_priority: bool
    ) -> None:
        self.cache = cache
        self.limits = limits
        self.stats = Stats()
        self._adapters = AdapterSlots(limits.adapters)
        self._cost_model = cost_model
        self._by_priority = by_priority
        self.running: list[Sequence] = []  # best first
        self.waiting: dict[int, Sequence] = {}  # by arrival
        self._queue: list[_Rank] = []  # a heap, with some ranks of sequences that have left
        self._live_steps = 0  # since the background's last turn
        self._suspects_turn = False

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.arrival] = sequence
        heapq.heappush(self._queue, self._rank(sequence))

    def remove(self, sequence: Sequence, failed: bool = False) -> None:
        if self.waiting.pop(sequence.arrival, None) is None:
            self.running.remove(sequence)
            self._release(sequence, failed)
        elif len(self._queue) > 2 * len(self.waiting):
            self._queue = sorted(map(self._rank, self.waiting.values()))

    def schedule(self) -> list[Chunk]:
        """The next step, with its cache reserved. Each chunk must be committed or removed."""
        if self._by_priority:
            self._admit_urgent()
        # Suspects of a crash get every other step, one at a time.
        if self._suspects_turn and (chunks := self._schedule_suspect()):
            return chunks
        self._suspects_turn = True
        return self._schedule_in_turn() or self._schedule_suspect()

    def add_drafts(self, chunk: Chunk, drafts: list[int]) -> None:
        """Only as many as there is room for: nobody is preempted for a guess."""
        count = self.cache.reserve_drafts(chunk.sequence.allocation, chunk.stop, len(drafts))
        chunk.drafts = drafts[:count]

    def commit(self, chunk: Chunk, accepted_drafts: int) -> None:
        """Call it once the step's new tokens are in the sequence."""
        sequence = chunk.sequence
        self.cache.commit(sequence.allocation, chunk.stop + accepted_drafts)
        if sequence.alone:
            sequence.alone = sequence.output_length < sequence.spec.alone_until

    def audit(self) -> None:
        self.cache.audit([sequence.allocation for sequence in self.running])
        slots = (sequence.adapter_slot for sequence in self.running)
        self._adapters.audit(slot for slot in slots if slot != NO_ADAPTER)
        assert self.running == sorted(self.running, key=self._rank), "running is out of order"
        assert set(map(self._rank, self.waiting.values())) <= set(self._queue), "a lost sequence"

    def _rank(self, sequence: Sequence) -> _Rank:
        spec = sequence.spec
        return spec.background, spec.priority if self._by_priority else 0, sequence.arrival

    def _schedule_in_turn(self) -> list[Chunk]:
        self._live_steps += 1
        is_due = self._live_steps > _LIVE_STEPS_IN_A_ROW
        if not is_due and (chunks := self._schedule_shared(background=False)):
            return chunks
        self._live_steps = 0
        return self._schedule_shared(background=True) or self._schedule_shared(background=False)

    def _schedule_shared(self, background: bool) -> list[Chunk]:
        chunks: list[Chunk] = []
        behind: list[Sequence] = []
        preemptions = self.stats.preemptions
        # A live request may arrive during a background step, so that is always a short one.
        # Its prompts get the last third.
        decoding_seconds = self._cost_model.smooth_seconds * 2 / 3 if background else math.inf
        for sequence in self.running:  # preemption shortens the list, from its far end
            if sequence.spec.background != background or sequence.alone or sequence.awaits_mask:
                continue
            start = sequence.allocation.computed
            if start + 1 < len(sequence.tokens) or sequence.pool:
                behind.append(sequence)
            # An overlapped loop leaves one with nothing to run while its last token is drawn.
            elif start < len(sequence.tokens) and decoding_seconds > 0:
                if self._reserve(sequence, start + 1):
                    chunks.append(Chunk(sequence, start, start + 1, start, True))
                if background:
                    decoding_seconds -= self._cost_model.seconds(start, 1)
        has_room = decoding_seconds > 0 and self.stats.preemptions == preemptions
        admitting = has_room and self._first_waiting(background) is not None
        if not (behind or admitting):
            return chunks

        smooth = background or bool(chunks)
        budget = Budget(self._cost_model, self.limits.rows, self.limits.outputs, chunks, smooth)
        if behind and admitting and not (self.limits.whole or background):
            chunks += self._admit_short(budget)
        for sequence in behind:
            if chunk := self._catch_up(sequence, budget):
                chunks.append(chunk)
            elif self.limits.whole:
                return chunks
        while admitting and budget.outputs and budget.rows_for(0, 1):
            admitted = self._admit(background)
            if admitted is None or admitted.alone:
                break
            if not (chunk := self._catch_up(admitted, budget)):
                break
            chunks.append(chunk)
        return chunks

    def _schedule_suspect(self) -> list[Chunk]:
        suspect = next((sequence for sequence in self.running if sequence.alone), None)
        if suspect is None or suspect.awaits_mask:
            return []
        self._suspects_turn = False
        streaming = any(sequence.output_length and not sequence.alone for sequence in self.running)
        budget = Budget(self._cost_model, self.limits.rows, self.limits.outputs, [], streaming)
        chunk = self._catch_up(suspect, budget)
        return [chunk] if chunk else []

    def _catch_up(self, sequence: Sequence, budget: Budget, lent: bool = False) -> Chunk | None:
        start, length = sequence.allocation.computed, len(sequence.tokens)
        first_output = sequence.first_output_row
        if self.limits.whole:
            rows = length if budget.has_room_for(0, length) else 0
        else:
            rows = length - start if lent else budget.rows_for(start, length - start)
        stop = min(start + rows, first_output + budget.outputs)
        if stop <= start or not self._reserve(sequence, stop):
            return None
        chunk = Chunk(sequence, start, stop, min(first_output, stop), stop == length)
        budget.spend(chunk, lent)
        return chunk

    def _admit_short(self, budget: Budget) -> list[Chunk]:
        """Lets prompts that can finish in this step pass a long one."""
        chunks: list[Chunk] = []
        rows = budget.rows_to_lend()
        while (sequence := self._admit(most_rows=rows)) and not sequence.alone:
            chunk = self._catch_up(sequence, budget, lent=True)
            assert chunk is not None
            chunks.append(chunk)
            rows -= chunk.rows
        return chunks

    def _admit_urgent(self) -> None:
        """A sequence takes the place of running ones whose priority is strictly worse."""
        while (first := self._first_waiting()) and self.running:
            if self._rank(first)[:2] >= self._rank(self.running[-1])[:2]:
                return
            if self._match(first)[1].next_is_pending:
                return
            if self._admit() is None:
                self._preempt_worst()

    def _first_waiting(self, background: bool = False) -> Sequence | None:
        """The best waiting sequence, if it is of that kind."""
        while self._queue and self._queue[0][-1] not in self.waiting:
            heapq.heappop(self._queue)
        if not self._queue or self._queue[0][0] != background:
            return None
        return self.waiting[self._queue[0][-1]]

    def _admit(self, background: bool = False, most_rows: int | None = None) -> Sequence | None:
        """Starts the best waiting sequence, with pages for all its known tokens, if it can."""
        sequence = self._first_waiting(background)
        if sequence is None:
            return None
        while True:
            has_place = len(self.running) < self.limits.sequences
            # It waits for a slot at the head of the queue, or a popular adapter would starve it.
            if has_place and self._adapters.has_room(sequence.spec.adapter):
                if sequence.tokens[-1] < 0:  # just preempted, with its last token on the device
                    return None
                keys, match = self._match(sequence)
                length = len(sequence.tokens)
                # Waiting for another's pages is how the choices of one request share their prompt.
                if match.next_is_pending:
                    return None
                if most_rows is not None and length - match.tokens > most_rows:
                    return None
                # A page is left for each running sequence, or the newcomer would soon be preempted.
                if allocation := self.cache.acquire(keys, match, length, spare=len(self.running)):
                    return self._start(sequence, allocation, match)
            if background or not (self.running and self.running[-1].spec.background):
                return None
            self._preempt_worst()

    def _start(self, sequence: Sequence, allocation: Allocation, match: Match) -> Sequence:
        heapq.heappop(self._queue)
        del self.waiting[sequence.arrival]
        sequence.allocation = allocation
        sequence.adapter_slot = self._adapters.acquire(sequence.spec.adapter)
        bisect.insort(self.running, sequence, key=self._rank)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(match.tokens, sequence.prompt_length)
            if self.cache.shares_prefixes:
                self.stats.prefix_queries += len(sequence.tokens)
                self.stats.prefix_hits += match.tokens
        return sequence

    def _match(self, sequence: Sequence) -> tuple[PageKeys, Match]:
        if sequence.keys is None:
            spec, page_size = sequence.spec, self.cache.page_size
            sequence.keys = PageKeys(
                sequence.tokens, page_size, spec.cache_salt, spec.images, identity(spec.adapter)
            )
        return sequence.keys, self.cache.match(sequence.keys, sequence.first_output_row)

    def _reserve(self, sequence: Sequence, stop: int) -> bool:
        """False if the sequence was itself preempted."""
        while not self.cache.reserve(sequence.allocation, stop):
            if self._preempt_worst() is sequence:
                return False
        return True

    def _release(self, sequence: Sequence, failed: bool = False) -> None:
        self.cache.release(sequence.allocation, failed)
        self._adapters.release(sequence.adapter_slot)
        del sequence.allocation, sequence.adapter_slot

    def _preempt_worst(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        self.add(sequence)
        self.stats.preemptions += 1
        sequence.preemptions += 1
        return sequence
