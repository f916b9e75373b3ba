"""A lasting cache with a tier on disk, from which a sequence's prefix is read while it waits.

Prefixes are written when their prompt has been read, and when their sequence ends. So they are
there after a crash as after an eviction, and neither waits for a write.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from weakref import WeakKeyDictionary, WeakSet

from selfright.cache.allocation import Allocation
from selfright.cache.keys import PageKeys
from selfright.cache.lasting import LastingCache
from selfright.cache.manager import Match
from selfright.cache.seals import Entry
from selfright.cache.store import Ask, Store
from selfright.cache.tables import Tables

_BATCH_BYTES = 32 << 20  # read at a time, and copied into the cache between two steps
_READ_SECONDS = 2.0  # for a look-up or a batch. After it the prefix is computed instead.
_POLL_SECONDS = 0.001


class OffloadingCache(LastingCache):
    has_tiers = True

    def __init__(
        self,
        pages: int,
        states: int,
        tables: Tables,
        most_idle_pages: int | None,
        store: Store,
        ask: Ask,
    ) -> None:
        super().__init__(pages, states, tables, most_idle_pages, store.seals, ask)
        self._store = store
        # For each waiting sequence: the keys of the longest prefix that memory and disk have.
        self._found: WeakKeyDictionary[PageKeys, Future[list[bytes]]] = WeakKeyDictionary()
        self._look_ups: deque[tuple[float, Future[list[bytes]]]] = deque()  # that may be under way
        self._restoring: tuple[PageKeys, Iterator[bool]] | None = None
        self._sought: WeakSet[PageKeys] = WeakSet()  # no others are worth writing
        self._awaited = False  # in this step
        self._unsaved: list[tuple[PageKeys, int, list[int]]] = []

    def expect(self, keys: PageKeys, limit: int) -> None:
        self._sought.add(keys)
        if not (reach := self._pages_within(limit)) or self._disk_is_stuck():
            return
        _ = keys[reach - 1]  # so that the reader's thread only reads them

        def has(key: bytes) -> bool:
            return self._pool_of(key)[0].has(key) or self._store.has(key)

        def look_up() -> list[bytes]:
            pages, _ = self.tables.longest_prefix(keys, reach, has, has if self._states else None)
            return self._keys(keys, pages, [pages])

        self._found[keys] = self._store.reader.submit(look_up)
        self._look_ups.append((time.monotonic(), self._found[keys]))

    def is_coming(self, keys: PageKeys, match: Match, length: int) -> bool:
        if match.next_is_pending or (found := self._found.get(keys)) is None:
            return match.next_is_pending
        if not found.done():
            coming = not self._disk_is_stuck()
        elif coming := bool(self._lacking(found.result())):
            if not self.has_room(match, length):
                return False  # it must wait in any case, or preempt
            self._restoring = self._restoring or (keys, self._restore(found.result()))
        if not coming:
            del self._found[keys]
        self._awaited |= coming
        return coming

    def commit(self, allocation: Allocation, computed: int) -> None:
        has_read_its_prompt = allocation.computed < allocation.snapshot_positions[0] <= computed
        super().commit(allocation, computed)
        if has_read_its_prompt:
            self._save(allocation)

    def release(self, allocation: Allocation, failed: bool = False) -> None:
        if not failed:
            self._save(allocation)
        super().release(allocation, failed)

    def forget(self, keys: PageKeys, tokens: int) -> None:
        super().forget(keys, tokens)
        pages, tables = range(tokens // self.page_size), range(len(self.tables.windows))
        gone = [keys.of(page, table) for page in pages for table in tables]
        gone += [keys[page] for page in pages] if self._states else []
        self._ask("discard", [Entry(0, key) for key in gone])

    def forget_prefixes(self, resets: int = 0) -> None:
        self._found.clear()
        self._restoring = None
        self._ask("clear", [])
        super().forget_prefixes(resets)

    def end_step(self, idle: bool = False) -> None:
        super().end_step()
        unsaved, self._unsaved = self._unsaved, []
        for prefix in unsaved:
            if entries := self._entries(*prefix):
                self._ask("save", entries)
        if idle and self._awaited:
            time.sleep(_POLL_SECONDS)
        self._awaited = False
        if self._restoring:
            keys, steps = self._restoring
            if not next(steps, False):
                self._found.pop(keys, None)
                self._restoring = None

    def close(self) -> None:
        self.end_step()
        self._ask("flush", [])

    def _save(self, allocation: Allocation) -> None:
        """Once the step's pages are sealed."""
        if allocation.keys not in self._sought:
            return
        pages = allocation.computed // self.page_size
        ends = {pages, *(at // self.page_size for at in allocation.snapshot_positions)}
        self._unsaved.append((allocation.keys, pages, sorted(ends)))

    def _disk_is_stuck(self) -> bool:
        while self._look_ups and self._look_ups[0][1].done():
            self._look_ups.popleft()
        return bool(self._look_ups) and time.monotonic() - self._look_ups[0][0] > _READ_SECONDS

    def _lacking(self, keys: list[bytes]) -> list[bytes]:
        return [key for key in keys if not self._pool_of(key)[0].has(key)]

    def _restore(self, keys: list[bytes]) -> Iterator[bool]:
        """It yields to let a step run, and ends early if an entry is gone or damaged."""
        wanted = deque(self._lacking(keys))
        while wanted:
            batch, size = [], 0
            while wanted and size < _BATCH_BYTES:
                batch.append(wanted.popleft())
                size += self._seals.content_bytes(batch[-1])
            self._ask("fetch", [Entry(0, key) for key in batch])
            deadline = time.monotonic() + _READ_SECONDS
            while not all(self._ask("poll", [])):
                if time.monotonic() > deadline:
                    return
                yield True
            if not self._install(self._lacking(batch), keys):
                return

    def _install(self, batch: list[bytes], prefix: list[bytes]) -> bool:
        """Whether all went in. The rest of the prefix is held meanwhile, or it might make way."""
        held = []
        for key in prefix:
            pool, _ = self._pool_of(key)
            if (slot := pool.find(key)) is not None:
                pool.hold(slot)
                held.append((pool, slot))
        entries = []
        for key in batch:
            pool, first = self._pool_of(key)
            if pool.available:
                held.append((pool, pool.take()))
                entries.append(Entry(first + held[-1][1], key))
        LastingCache.end_step(self)  # the seals of what has made way go before the new ones come
        restored = self._ask("restore", entries)
        for entry, is_there in zip(entries, restored, strict=True):
            pool, first = self._pool_of(entry.key)
            if is_there:
                pool.publish(entry.slot - first, entry.key)
            pool.changes = {}  # it came with its seal
        for pool, slot in reversed(held):
            pool.drop(slot)
        return sum(restored) == len(batch)
