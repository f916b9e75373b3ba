"""The cache as the scheduler sees it: match, acquire, reserve, commit, release and audit."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import NamedTuple

from selfright.cache.allocation import NO_PAGE, NO_STATE, Allocation
from selfright.cache.keys import PageKeys
from selfright.cache.pool import Pool
from selfright.cache.states import States
from selfright.cache.tables import Tables

# A chat prompt ends with a few tokens that open the reply, and that the next turn may spell
# differently. A snapshot before them serves that turn, other choices and plain repeats.
_REPLY_OPENING_TOKENS = 8


class Match(NamedTuple):
    """A prefix that the cache has. It is stale once the cache changes."""

    tables: list[list[int]]  # as in an Allocation
    pages: int  # the full ones in each. One more may follow them: see LastingCache.
    tokens: int
    snapshot: int
    shared_tokens: (
        int  # more than `tokens` if it lacks a state's snapshot or a window's pages there
    )
    next_is_pending: bool  # a live sequence is about to publish the next page


class Cache:
    """All tables take their pages from one pool."""

    has_tiers = False

    def __init__(
        self,
        pages: int,
        states: int,
        tables: Tables,
        share_prefixes: bool,
        most_idle_pages: int | None = None,
    ) -> None:
        self.tables = tables
        self.page_size = tables.page_size
        self.has_windows = any(tables.windows)
        self.shares_prefixes = share_prefixes
        self._pages = Pool(pages, most_idle_pages)
        self._states = States(states, self.page_size, share_prefixes) if states else None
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
        if not self.shares_prefixes:
            return Match([[] for _ in self.tables.windows], 0, 0, NO_STATE, 0, False)
        states, size = self._states, self.page_size
        reach = self._pages_within(limit)
        count, seen = self.tables.longest_prefix(
            keys, reach, self._pages.has, states.has if states else None
        )
        tables = []
        for table, window in enumerate(self.tables.windows):
            first = self.tables.first_page(window, count * size)
            found = [self._pages.slot_of(keys.of(index, table)) for index in range(first, count)]
            tables.append([NO_PAGE] * first + found)
        snapshot = states.slot_of(keys[count - 1]) if states and count else NO_STATE
        next_is_pending = seen < reach and keys[seen] in self._pending
        return Match(
            tables, count, min(count * size, limit), snapshot, seen * size, next_is_pending
        )

    def expect(self, keys: PageKeys, limit: int) -> None:
        """Hears of a sequence that has begun to wait, whose prefix may lie in a slower tier."""

    def is_coming(self, keys: PageKeys, match: Match, length: int) -> bool:
        """Whether the sequence will soon find a longer prefix than this, and should wait."""
        return match.next_is_pending

    def has_room(self, match: Match, length: int, spare: int = 0) -> bool:
        needed = 0
        for window, pages in zip(self.tables.windows, match.tables, strict=True):
            held = self.tables.held(window, match.pages * self.page_size, length)
            needed += len(held) - sum(map(self._pages.is_held, pages[held.start :])) + spare
        if needed > self._pages.available:
            return False
        return not self._states or bool(self._states.available)

    def acquire(
        self, keys: PageKeys, match: Match, length: int, spare: int = 0
    ) -> Allocation | None:
        """Room for `length` tokens, if `spare` pages a table would remain; or nothing changes."""
        if not self.has_room(match, length, spare):
            return None
        tables = [array("i", pages) for pages in match.tables]
        allocation = Allocation(keys, tables, match.tokens, match.pages)
        for page in allocation.held_pages():
            self._pages.hold(page)
        self.reserve_ahead(allocation, length)
        if self.shares_prefixes:
            unpublished = range(match.shared_tokens // self.page_size, length // self.page_size)
            allocation.pending = {keys[index] for index in unpublished} - self._pending
            self._pending |= allocation.pending
        end_of_turn = max(length - _REPLY_OPENING_TOKENS, 0)
        allocation.snapshot_positions = (
            end_of_turn - end_of_turn % self.page_size,
            match.shared_tokens,
        )
        if self._states:
            self._states.start(allocation, match.snapshot)
        return allocation

    def reserve_ahead(self, allocation: Allocation, length: int) -> bool:
        """Pages for the known tokens: all, or in a window the next few hundred. False if none are
        left, as they may not be when others share the pages that the window has passed."""
        held = (self.tables.held(w, allocation.computed, length) for w in self.tables.windows)
        return self._grow(allocation, [pages.stop for pages in held])

    def reach(self, allocation: Allocation, stop: int) -> int:
        """`stop`, or else the last position that there are pages for."""
        pages, lengths = self.tables.pages(stop), [len(table) for table in allocation.tables]
        while sum(max(pages - length, 0) for length in lengths) > self._pages.available:
            pages -= 1
        return min(stop, pages * self.page_size)

    def reserve(self, allocation: Allocation, stop: int) -> bool:
        """Prepares a step that computes tokens up to `stop`. False if the pages have run out."""
        if not self._cover(allocation, stop):
            return False
        if self._states:
            self._states.reserve(allocation, stop)
        return True

    def reserve_drafts(self, allocation: Allocation, stop: int, count: int) -> int:
        """Adds up to `count` tokens, which may be rejected, to a reserved step. Says how many."""
        count = self.reach(allocation, stop + count) - stop
        if self._states:
            count = min(count, self._states.available)
            self._states.reserve_drafts(allocation, stop, count)
        self._cover(allocation, stop + count)
        return count

    def commit(self, allocation: Allocation, computed: int) -> None:
        """After a step that succeeded: `computed` is its stop, plus the drafts accepted."""
        filled = range(allocation.computed // self.page_size, computed // self.page_size)
        allocation.computed = computed
        if filled and self.shares_prefixes:
            for index in filled:
                for table, pages in enumerate(allocation.tables):
                    self._pages.publish(pages[index], allocation.keys.of(index, table))
                if (key := allocation.keys[index]) in allocation.pending:
                    allocation.pending.remove(key)
                    self._pending.remove(key)
        if filled and self.has_windows:
            self._slide(allocation, filled.start * self.page_size)
        if self._states:
            self._states.commit(allocation)

    def release(self, allocation: Allocation, failed: bool = False) -> None:
        """What a failed sequence computed or read is suspect, so it is unpublished."""
        self._pending -= allocation.pending
        if failed and self.shares_prefixes:
            self.forget(allocation.keys, allocation.computed)
        # The last pages go idle first, so a prefix is evicted from its end.
        for page in reversed(allocation.held_pages()):
            self._pages.drop(page)
        if self._states:
            for slot in allocation.held_states():
                self._states.drop(slot)

    def forget(self, keys: PageKeys, tokens: int) -> None:
        for index in range(tokens // self.page_size):
            for table in range(len(self.tables.windows)):
                self._pages.unpublish_key(keys.of(index, table))
            if self._states:
                self._states.unpublish_key(keys[index])

    def forget_prefixes(self, resets: int = 0) -> None:
        """`resets` is how often the front end has asked for this."""
        for pool in self._pools():
            pool.unpublish_all()

    def end_step(self, idle: bool = False) -> None:
        """After all of a step's commits and releases. It is `idle` if it had no rows."""

    def close(self) -> None:
        """Before the worker exits of its own accord."""

    def audit(self, allocations: Collection[Allocation]) -> None:
        """Raises AssertionError unless `allocations` account for exactly all that is in use."""
        self._pages.audit(page for allocation in allocations for page in allocation.held_pages())
        if self._states:
            self._states.audit(
                slot for allocation in allocations for slot in allocation.held_states()
            )
        pending = {key for allocation in allocations for key in allocation.pending}
        assert pending == self._pending, "a page is awaited that nobody will compute"

    def _pages_within(self, limit: int) -> int:
        tokens = limit if self._states else limit + 1
        return tokens // self.page_size if self.shares_prefixes else 0

    def _pools(self) -> list[Pool]:
        return [self._pages, self._states] if self._states else [self._pages]

    def _cover(self, allocation: Allocation, tokens: int) -> bool:
        if tokens <= min(map(len, allocation.tables)) * self.page_size:
            return True
        return self._grow(allocation, [self.tables.pages(tokens)] * len(allocation.tables))

    def _grow(self, allocation: Allocation, lengths: list[int]) -> bool:
        """Table by table, so that each one's pages lie together in memory."""
        wanted = list(zip(allocation.tables, lengths, strict=True))
        if sum(max(length - len(pages), 0) for pages, length in wanted) > self._pages.available:
            return False
        for pages, length in wanted:
            pages.extend(self._pages.take() for _ in range(length - len(pages)))
        return True

    def _slide(self, allocation: Allocation, since: int) -> None:
        """Gives back the pages that the windows have passed since that position."""
        first_page = self.tables.first_page
        for window, pages in zip(self.tables.windows, allocation.tables, strict=True):
            for index in range(first_page(window, since), first_page(window, allocation.computed)):
                page, pages[index] = pages[index], NO_PAGE
                if page == NO_PAGE or window is None:
                    continue
                if not (self._pages.is_shared(page) or self._is_wanted(allocation, window, index)):
                    self._pages.unpublish(page)
                self._pages.drop(page)

    def _is_wanted(self, allocation: Allocation, window: int, index: int) -> bool:
        """Whether a page that its window has passed stays cached, for others to go on from.

        Two windows are kept before a likely position, so that a prompt with another ending finds
        one. With no full table nothing shows where prompts branch, and all are kept.
        """
        if index < allocation.matched or None not in self.tables.windows:
            return True
        start = index * self.page_size
        return any(
            position - 2 * window - self.page_size < start < position + _REPLY_OPENING_TOKENS
            for position in allocation.snapshot_positions
        )
