"""Which sequences run and which wait: seats, pages and adapter slots, and who gives them up."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile

from selfright.cache.keys import PageKeys
from selfright.cache.manager import Cache, Match
from selfright.protocol.messages import Stats
from selfright.system.fair_queue import FairQueue, Share
from selfright.worker.scheduling.adapters import NO_ADAPTER, AdapterSlots, identity
from selfright.worker.scheduling.sequence import Sequence

_CANDIDATES = 32  # the requests that are looked at, past those that cannot start yet
_SEATS_FREED = 8  # for requests that have less than their share, ahead of their admission


def _order(sequence: Sequence) -> tuple[tuple[int, int], int]:
    return sequence.share.rank, sequence.arrival


class Seating:
    """Better ranks go first, and equals share: see FairQueue.

    The oldest running sequence of the best rank is preempted only by an older one, and any one
    fits the cache alone. So it always finishes, and none starves.
    """

    def __init__(self, cache: Cache, seats: int, adapters: int, by_priority: bool) -> None:
        self.cache = cache
        self.stats = Stats()
        self.running: list[Sequence] = []  # by rank, then arrival
        self.waiting: dict[int, Sequence] = {}  # by arrival
        self.queue = FairQueue[Sequence](seats)
        self._seats = seats
        self._adapters = AdapterSlots(adapters)
        self._by_priority = by_priority

    def add(self, sequence: Sequence) -> None:
        spec = sequence.spec
        rank = spec.background, spec.priority if self._by_priority else 0
        sequence.share = Share(rank, spec.tenant, spec.submission or -1 - spec.id)
        self.waiting[sequence.arrival] = sequence
        self.queue.add(sequence.share, sequence.arrival, sequence)
        if sequence.keys is None and self.cache.has_tiers:
            self.cache.expect(self._keys(sequence), sequence.first_output_row)

    def remove(self, sequence: Sequence, failed: bool = False) -> None:
        if self.waiting.pop(sequence.arrival, None) is None:
            self._unseat(sequence, failed)
        else:
            self.queue.remove(sequence.share, sequence.arrival)

    def audit(self) -> None:
        encoded = [sequence.encoder_output for sequence in self.running if sequence.encoder_output]
        self.cache.audit([*(sequence.allocation for sequence in self.running), *encoded])
        slots = (sequence.adapter_slot for sequence in self.running)
        self._adapters.audit(slot for slot in slots if slot != NO_ADAPTER)
        assert self.running == sorted(self.running, key=_order), "running is out of order"
        held = Counter(sequence.share for sequence in self.running)
        waiting = Counter(sequence.share for sequence in self.waiting.values())
        for share in held | waiting:
            request = self.queue.parties(share)[-1]
            assert (request.held, len(request.line)) == (held[share], waiting[share]), "miscounted"

    def candidates(self, background: bool = False) -> Iterator[Sequence]:
        """Each request's next sequence, best first. Background ones only if no other waits."""
        heads = islice(self.queue.heads(_CANDIDATES), _CANDIDATES)
        return takewhile(lambda sequence: sequence.spec.background == background, heads)

    def admit(self, background: bool = False, most_rows: int | None = None) -> Sequence | None:
        """Starts the best waiting sequence that can start, with pages for all its known tokens."""
        too_long: list[Share] = []
        for sequence, match in self._ready(background):
            if most_rows is not None and len(sequence.tokens) - match.tokens > most_rows:
                too_long.append(sequence.share)
            elif not any(self._yields_to(sequence.share, other) for other in too_long):
                # Nothing passes one that lacks a seat or pages, or small ones would starve it.
                return sequence if self._start_over_worse(sequence, between_steps=False) else None
        return None

    def admit_urgent(self) -> None:
        """A sequence takes the place of running ones whose priority is strictly worse."""
        while self.running and (first := next(self.candidates(), None)):
            if first.share.rank >= self.running[-1].share.rank:
                return
            sequence, _ = next(self._ready(between_steps=True), (None, None))
            if sequence is None or sequence.share.rank >= self.running[-1].share.rank:
                return
            if not self._start_over_worse(sequence, between_steps=True):
                return

    def rebalance(self) -> None:
        """Frees a seat and pages for requests that hold less than their share."""
        if not (self.running and self.waiting):
            return
        worst = self.running[-1].share
        if self.queue.is_even(worst) or self.queue.is_alone(worst):
            return
        promised: Counter[str] = Counter()
        at_their_share: set[str] = set()
        # A list, since preemption changes the queue.
        for sequence, _ in list(
            islice(self._ready(self.running[-1].spec.background), _SEATS_FREED)
        ):
            if sequence.share.rank != worst.rank:
                return
            tenant = sequence.share.tenant
            while tenant not in at_their_share:
                if self._fits(sequence, seats=promised.total() + 1):
                    promised[tenant] += 1
                    break
                if victim := self._victim_for(sequence.share, promised[tenant]):
                    self._preempt(victim)
                else:
                    at_their_share.add(tenant)

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """False if the sequence was itself preempted."""
        while not self.cache.reserve(sequence.allocation, stop):
            if not self._free_pages_for(sequence):
                return False
        return True

    def reserve_ahead(self) -> None:
        """Between steps, so that reading a prompt never has to preempt within one."""
        for sequence in [each for each in self.running if each.unread > 1 or each.pool]:
            while sequence.arrival not in self.waiting:
                if self.cache.reserve_ahead(sequence.allocation, len(sequence.tokens)):
                    break
                self._free_pages_for(sequence)

    def _free_pages_for(self, sequence: Sequence) -> bool:
        """False if it was the one to be preempted."""
        self._preempt(victim := self._most_favoured())
        return victim is not sequence

    def _ready(
        self, background: bool = False, between_steps: bool = False
    ) -> Iterator[tuple[Sequence, Match]]:
        """The candidates that lack nothing but, perhaps, a seat or pages."""
        awaits_slot = False
        for sequence in self.candidates(background):
            if sequence.tokens[-1] < 0:  # just preempted, with its last token on the device
                return
            if sequence.spec.adapter:
                # Only the base model passes one that lacks a slot, or a popular adapter would
                # starve it.
                awaits_slot = awaits_slot or self._slot_holders(sequence, between_steps) is None
                if awaits_slot:
                    continue
            match = self._match(sequence)
            # Waiting for another's pages is how the choices of one request share their prompt.
            if (encoded := self._match_encoded(sequence)) and encoded.next_is_pending:
                continue
            if not self.cache.is_coming(self._keys(sequence), match, len(sequence.tokens)):
                yield sequence, match

    def _yields_to(self, share: Share, other: Share) -> bool:
        """Whether it must not take a seat that may have been freed for the other."""
        return share.rank == other.rank and self.queue.lead(share, other) > 0

    def _may_evict(self, sequence: Sequence, other: Sequence, between_steps: bool) -> bool:
        """A step that is under way may have rows of any but the background sequences."""
        if between_steps:
            return other.share.rank > sequence.share.rank
        return other.spec.background and not sequence.spec.background

    def _slot_holders(self, sequence: Sequence, between_steps: bool) -> list[Sequence] | None:
        """The fewest to preempt for its adapter to have a slot, or None if that cannot be done."""
        if self._adapters.has_room(sequence.spec.adapter):
            return []
        holders: dict[int, list[Sequence]] = {}
        for other in self.running:
            if other.adapter_slot != NO_ADAPTER:
                holders.setdefault(other.adapter_slot, []).append(other)
        worse = (h for h in holders.values() if self._may_evict(sequence, h[0], between_steps))
        return min(worse, key=len, default=None)

    def _start_over_worse(self, sequence: Sequence, between_steps: bool) -> bool:
        for holder in self._slot_holders(sequence, between_steps) or ():
            self._preempt(holder)
        while not self._start(sequence):
            if not (self.running and self._may_evict(sequence, self.running[-1], between_steps)):
                return False
            self._preempt(self._most_favoured())
        return True

    def _most_favoured(self, tenant: str | None = None) -> Sequence:
        """In the worst rank, the newest of the largest request of this or the largest tenant."""
        worst = self.running[-1]
        if self.queue.is_even(worst.share):
            return worst

        def holdings(sequence: Sequence) -> tuple[bool, int, int, int]:
            _, owner, request = self.queue.parties(sequence.share)
            is_asked = sequence.share.tenant == tenant
            return is_asked, owner.load, max(request.load, 1), sequence.arrival

        equals = takewhile(lambda s: s.share.rank == worst.share.rank, reversed(self.running))
        return max(equals, key=holdings)

    def _victim_for(self, share: Share, promised: int) -> Sequence | None:
        """One whose tenant or request would still hold no less, so that none is won back."""
        for tenant in (None, share.tenant):
            victim = self._most_favoured(tenant)
            margin = 1 + (promised if victim.share.tenant != share.tenant else 0)
            if self.queue.lead(victim.share, share) > margin:
                return victim
        return None

    def _fits(self, sequence: Sequence, seats: int) -> bool:
        if len(self.running) + seats > self._seats:
            return False
        match, length, spare = self._match(sequence), len(sequence.tokens), len(self.running)
        if encoded := self._match_encoded(sequence):
            spare += self.cache.tables.pages(length)
            return self.cache.has_room(encoded, sequence.encoder_rows, spare)
        return self.cache.has_room(match, length, spare)

    def _start(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._seats:
            return False
        if (encoded := self._match_encoded(sequence)) and sequence.encoder_keys:
            if not self._fits(sequence, seats=1):  # then so do its own pages, below
                return False
            keys, rows = sequence.encoder_keys, sequence.encoder_rows
            sequence.encoder_output = self.cache.acquire(keys, encoded, rows)
        match = self._match(sequence)
        # A page is left for each running sequence, or the newcomer would soon be preempted.
        allocation = self.cache.acquire(
            self._keys(sequence), match, len(sequence.tokens), spare=len(self.running)
        )
        if allocation is None:
            return False
        self.queue.hold(sequence.share)
        self.remove(sequence)
        sequence.allocation = allocation
        sequence.adapter_slot = self._adapters.acquire(sequence.spec.adapter)
        bisect.insort(self.running, sequence, key=_order)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(match.tokens, sequence.prompt_length)
            if self.cache.shares_prefixes:
                self.stats.prefix_queries += len(sequence.tokens)
                self.stats.prefix_hits += match.tokens
        return True

    def _keys(self, sequence: Sequence) -> PageKeys:
        if sequence.keys is None:
            spec, page_size = sequence.spec, self.cache.page_size
            given = spec.encoder_input  # such a model takes no adapter
            scope = b"decoder" + given.digest if given else identity(spec.adapter)
            sequence.keys = PageKeys(
                sequence.tokens, page_size, spec.cache_salt, spec.images, scope
            )
        return sequence.keys

    def _match(self, sequence: Sequence) -> Match:
        return self.cache.match(self._keys(sequence), sequence.first_output_row)

    def _match_encoded(self, sequence: Sequence) -> Match | None:
        """Of the pages of its encoder's output. If any is missing, all are written again."""
        if (given := sequence.spec.encoder_input) is None:
            return None
        if sequence.encoder_keys is None:
            size, salt = self.cache.page_size, sequence.spec.cache_salt
            rows = sequence.encoder_rows = self.cache.tables.pages(given.length) * size
            sequence.encoder_keys = PageKeys([0] * rows, size, salt, (), b"encoder" + given.digest)
        return self.cache.match(sequence.encoder_keys, sequence.encoder_rows)

    def _unseat(self, sequence: Sequence, failed: bool = False) -> None:
        self.running.remove(sequence)
        self.queue.release(sequence.share)
        self.cache.release(sequence.allocation, failed)
        if sequence.encoder_output:
            self.cache.release(sequence.encoder_output, failed)
            sequence.encoder_output = None
        self._adapters.release(sequence.adapter_slot)
        del sequence.allocation, sequence.adapter_slot

    def _preempt(self, sequence: Sequence) -> None:
        self.add(sequence)  # first, so that its request keeps its turn
        self._unseat(sequence)
        self.stats.preemptions += 1
        sequence.preemptions += 1
