"""The cache as the scheduler sees it: match, acquire, reserve, commit, release and audit."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import NamedTuple

from selfright.cache.allocation import NO_STATE, Allocation
from selfright.cache.keys import PageKeys
from selfright.cache.pool import Pool
from selfright.cache.states import States

# A chat prompt ends with a few tokens that open the reply, and that the next turn may spell
# differently. A snapshot before them serves that turn, other choices and plain repeats.
_REPLY_OPENING_TOKENS = 8


class Match(NamedTuple):
    """A prefix that the cache has. It is stale once the cache changes."""

    pages: list[int]
    tokens: int
    snapshot: int
    shared_tokens: int  # more than `tokens` if a hybrid model has pages there but no snapshot
    next_is_pending: bool  # a live sequence is about to publish the next page


class Cache:
    def __init__(
        self,
        pages: int,
        states: int,
        page_size: int,
        share_prefixes: bool,
        most_idle_pages: int | None = None,
    ) -> None:
        self.page_size = page_size
        self.shares_prefixes = share_prefixes
        self._pages = Pool(pages, most_idle_pages)
        self._states = States(states, page_size, share_prefixes) if states else None
        self._pending: set[bytes] = set()

    @property
    def usage(self) -> float:
        """The share that live sequences hold, of the fuller pool."""
        return max(1 - pool.available / pool.size for pool in self._pools())

    def match(self, keys: PageKeys, limit: int) -> Match:
        """The longest usable prefix of at most `limit` tokens.

        Without state, it may end one token short of its last page. Computing that token again
        writes into a shared page, but only the bits that are already there.
        """
        reach = limit if self._states else limit + 1
        pages: list[int] = []
        next_is_pending = False
        for index in range(reach // self.page_size if self.shares_prefixes else 0):
            page = self._pages.find(keys[index])
            if page is None:
                next_is_pending = keys[index] in self._pending
                break
            pages.append(page)
        shared_tokens = len(pages) * self.page_size
        snapshot = NO_STATE
        while self._states and pages:
            if (found := self._states.find(keys[len(pages) - 1])) is not None:
                snapshot = found
                break
            pages.pop()
        tokens = min(len(pages) * self.page_size, limit)
        return Match(pages, tokens, snapshot, shared_tokens, next_is_pending)

    def has_room(self, match: Match, length: int, spare: int = 0) -> bool:
        needed = -(-length // self.page_size)
        in_use = sum(map(self._pages.is_held, match.pages))
        if needed - in_use + spare > self._pages.available:
            return False
        return not self._states or bool(self._states.available)

    def acquire(
        self, keys: PageKeys, match: Match, length: int, spare: int = 0
    ) -> Allocation | None:
        """Room for `length` tokens, if `spare` pages would remain. Otherwise nothing changes."""
        if not self.has_room(match, length, spare):
            return None
        for page in match.pages:
            self._pages.hold(page)
        allocation = Allocation(keys, array("i", match.pages), match.tokens)
        self._grow(allocation, length)
        if self.shares_prefixes:
            unpublished = range(match.shared_tokens // self.page_size, length // self.page_size)
            allocation.pending = {keys[index] for index in unpublished} - self._pending
            self._pending |= allocation.pending
        if self._states:
            end_of_turn = max(length - _REPLY_OPENING_TOKENS, 0)
            allocation.snapshot_positions = (
                end_of_turn - end_of_turn % self.page_size,
                match.shared_tokens,
            )
            self._states.start(allocation, match.snapshot)
        return allocation

    def reserve(self, allocation: Allocation, stop: int) -> bool:
        """Prepares a step that computes tokens up to `stop`. False if the pages have run out."""
        missing = stop - len(allocation.pages) * self.page_size
        if missing > 0:
            if missing > self._pages.available * self.page_size:
                return False
            self._grow(allocation, stop)
        if self._states:
            self._states.reserve(allocation, stop)
        return True

    def reserve_drafts(self, allocation: Allocation, stop: int, count: int) -> int:
        """Adds up to `count` tokens, which may be rejected, to a reserved step. Says how many."""
        count = min(count, (len(allocation.pages) + self._pages.available) * self.page_size - stop)
        if self._states:
            count = min(count, self._states.available)
            self._states.reserve_drafts(allocation, stop, count)
        self._grow(allocation, stop + count)
        return count

    def commit(self, allocation: Allocation, computed: int) -> None:
        """After a step that succeeded: `computed` is its stop, plus the drafts accepted."""
        filled = range(allocation.computed // self.page_size, computed // self.page_size)
        allocation.computed = computed
        if filled and self.shares_prefixes:
            for index in filled:
                key = allocation.keys[index]
                self._pages.publish(allocation.pages[index], key)
                if key in allocation.pending:
                    allocation.pending.remove(key)
                    self._pending.remove(key)
        if self._states:
            self._states.commit(allocation)

    def release(self, allocation: Allocation, failed: bool = False) -> None:
        """What a failed sequence computed or read is suspect, so it is unpublished."""
        self._pending -= allocation.pending
        if failed and self.shares_prefixes:
            for index in range(allocation.computed // self.page_size):
                for pool in self._pools():
                    pool.unpublish_key(allocation.keys[index])
        # The last pages go idle first, so a prefix is evicted from its end.
        for page in reversed(allocation.pages):
            self._pages.drop(page)
        if self._states:
            for slot in allocation.held_states():
                self._states.drop(slot)

    def forget_prefixes(self) -> None:
        for pool in self._pools():
            pool.unpublish_all()

    def audit(self, allocations: Collection[Allocation]) -> None:
        """Raises AssertionError unless `allocations` account for exactly all that is in use."""
        self._pages.audit(page for allocation in allocations for page in allocation.pages)
        if self._states:
            self._states.audit(
                slot for allocation in allocations for slot in allocation.held_states()
            )
        pending = {key for allocation in allocations for key in allocation.pending}
        assert pending == self._pending, "a page is awaited that nobody will compute"

    def _pools(self) -> list[Pool]:
        return [self._pages, self._states] if self._states else [self._pages]

    def _grow(self, allocation: Allocation, tokens: int) -> None:
        while len(allocation.pages) * self.page_size < tokens:
            allocation.pages.append(self._pages.take())
