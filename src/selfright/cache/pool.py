"""Numbered slots that are shared by count, and found again by the key of their contents."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Pool:
    """A slot is held, idle (published, with no holder), free, or fresh (never used).

    Bookkeeping grows with use, not with `size`, as the memory behind the slots does.
    """

    def __init__(self, size: int, most_idle: int | None = None) -> None:
        """Past `most_idle`, an idle slot is used again rather than a fresh one."""
        self.size = size
        self._most_idle = size if most_idle is None else most_idle
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest idle first
        self._free: list[int] = []
        self._first_fresh = 0
        self._slot_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # For an owner that asks: the key that each slot has been given, or b"" if it lost one.
        self.changes: dict[int, bytes] | None = None

    def adopt(self, keys: dict[int, bytes]) -> None:
        """Into an unused pool, as idle slots. The first is the first to be evicted."""
        self._idle.update((slot, None) for slot, key in keys.items() if self.publish(slot, key))
        self._first_fresh = max(keys, default=-1) + 1
        self._free = [slot for slot in range(self._first_fresh)[::-1] if slot not in self._idle]

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def take(self) -> int:
        """A slot to write to. Free ones come before fresh ones, which would grow the process."""
        may_grow = self._first_fresh < self.size and len(self._idle) <= self._most_idle
        if not self._free and not may_grow:
            self.unpublish(next(iter(self._idle)))
        if self._free:
            slot = self._free.pop()
        else:
            slot = self._first_fresh
            self._first_fresh += 1
        self._holders[slot] = 1
        return slot

    def is_held(self, slot: int) -> bool:
        return slot in self._holders

    def is_shared(self, slot: int) -> bool:
        return self._holders[slot] > 1

    def hold(self, slot: int) -> None:
        """Shares a slot that `find` returned."""
        self._idle.pop(slot, None)
        self._holders[slot] = self._holders.get(slot, 0) + 1

    def drop(self, slot: int) -> None:
        self._holders[slot] -= 1
        if self._holders[slot] == 0:
            del self._holders[slot]
            if slot in self._key_of:
                self._idle[slot] = None
            else:
                self._free.append(slot)

    def has(self, key: bytes) -> bool:
        return key in self._slot_of

    def slot_of(self, key: bytes) -> int:
        return self._slot_of[key]

    def find(self, key: bytes) -> int | None:
        return self._slot_of.get(key)

    def publish(self, slot: int, key: bytes) -> bool:
        """Freezes a held slot and offers it to others, unless one has the same contents."""
        if key in self._slot_of:
            return False
        self._slot_of[key] = slot
        self._key_of[slot] = key
        if self.changes is not None:
            self.changes[slot] = key
        return True

    def unpublish(self, slot: int) -> None:
        """The slot cannot be found again, but its holders keep it."""
        if slot in self._key_of:
            del self._slot_of[self._key_of.pop(slot)]
            if self.changes is not None:
                self.changes[slot] = b""
        if slot in self._idle:
            del self._idle[slot]
            self._free.append(slot)

    def unpublish_key(self, key: bytes) -> None:
        if key in self._slot_of:
            self.unpublish(self._slot_of[key])

    def unpublish_all(self) -> None:
        for slot in list(self._key_of):
            self.unpublish(slot)

    def audit(self, held: Iterable[int]) -> None:
        """`held` lists each slot once for each of its holders."""
        assert Counter(held) == self._holders, "a slot's count differs from its holders"
        used = sorted([*self._holders, *self._idle, *self._free])
        assert used == list(range(self._first_fresh)), "a slot is lost, or in two places"
        assert self._first_fresh <= self.size, "the pool is overdrawn"
        assert {key: slot for slot, key in self._key_of.items()} == self._slot_of, "a stale key"
        assert self._key_of.keys() - self._holders.keys() == self._idle.keys(), "a stale idle slot"
