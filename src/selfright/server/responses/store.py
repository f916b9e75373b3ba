"""Responses that can be fetched or continued, within one budget of bytes.

Each holds its whole conversation, so dropping one never breaks another. All are lost at a restart.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from cachetools import LRUCache

from selfright.protocol.errors import UnavailableError
from selfright.server.http.access import caller
from selfright.server.http.failures import HttpError
from selfright.server.responses.event_log import EventLog

_OVERHEAD = 512  # of an entry's objects, roughly
_UNREAD_SECONDS = 600.0


@dataclass
class Stored:
    inputs: bytes  # JSON of every item before the response's own output
    response: bytes = b""  # its JSON, once it has ended
    background: bool = False
    events: EventLog | None = None  # only if it is streamed in the background
    # While it runs in the background:
    task: asyncio.Task[None] | None = None
    peek: Callable[[], bytes] | None = None
    owner: str = ""  # the `caller` that made it

    @property
    def size(self) -> int:
        events = self.events.size if self.events else 0
        return _OVERHEAD + len(self.inputs) + len(self.response) + events

    def json(self) -> bytes:
        return self.peek() if self.peek else self.response

    def announce(self, events: list[bytes]) -> None:
        if self.events:
            self.events.extend(events)


@dataclass
class _Entry:
    stored: Stored
    size: int
    reserved: int = 0  # what a running one was expected to need
    since: float = field(default_factory=time.monotonic)

    @property
    def claim(self) -> int:
        return max(self.size, self.reserved)


class _Entries:
    """By id, oldest first, with their totals."""

    def __init__(self) -> None:
        self.by_id: OrderedDict[str, _Entry] = OrderedDict()
        self.size = self.claim = 0

    def put(self, response_id: str, entry: _Entry) -> None:
        self.pop(response_id)
        self.by_id[response_id] = entry
        self.size += entry.size
        self.claim += entry.claim

    def resize(self, response_id: str, size: int) -> None:
        entry = self.by_id[response_id]
        self.size += size - entry.size
        self.claim += max(size, entry.reserved) - entry.claim
        entry.size = size

    def pop(self, response_id: str) -> _Entry | None:
        if entry := self.by_id.pop(response_id, None):
            self.size -= entry.size
            self.claim -= entry.claim
        return entry


class ResponseStore:
    """The least recently used go first.

    A background response has nowhere else to be read. So it is not dropped while it runs, nor until
    its client has had the result, or has left it for ten minutes: new ones are refused instead.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._full = f"{limit} bytes (--max-response-store-bytes)"
        self._running, self._unread = _Entries(), _Entries()
        # `_make_room` bounds it, because its room is whatever the other two leave.
        self._evictable: LRUCache[str, _Entry] = LRUCache(math.inf, lambda entry: entry.size)

    def get(self, response_id: str, param: str | None = None) -> Stored:
        """Another key's response is as one that never was."""
        groups = (self._running.by_id, self._unread.by_id, self._evictable)
        entry = next(filter(None, (group.get(response_id) for group in groups)), None)
        if entry is None or entry.stored.owner != caller.get():
            raise HttpError(
                404,
                f"There is no response {response_id[:100]!r}. Responses are kept in memory until "
                f"a restart, and only the latest {self._limit} bytes of them "
                "(--max-response-store-bytes). Send the whole conversation as input instead.",
                param,
                "previous_response_not_found" if param == "previous_response_id" else None,
            )
        self._note_read(response_id)
        return entry.stored

    async def follow(
        self, response_id: str, log: EventLog, start: int
    ) -> AsyncGenerator[bytes, None]:
        """As EventLog.follow. A client that gets to the end has had the result."""
        async with aclosing(log.follow(start)) as batches:
            async for batch in batches:
                yield batch
        self._note_read(response_id)

    def hold(self, response_id: str, stored: Stored, size: int, expected: int) -> None:
        """Makes room for one that starts in the background, and is expected to grow to so much."""
        if expected > self._limit:
            raise HttpError(
                400,
                f"This background response may need {expected} bytes, and must fit in "
                f"{self._full}. Send less input, ask for fewer tokens or logprobs, or leave "
                "background off.",
                "background",
            )
        if expected > self._unclaimed():
            raise UnavailableError(
                f"Background responses that are running, or have not been fetched, leave too "
                f"little of {self._full}. Fetch them, or try again shortly."
            )
        self._running.put(response_id, _Entry(stored, size, expected))
        self._make_room()

    def resize(self, response_id: str, size: int) -> None:
        """Of one that is running. Raises if there is no room for it to go on."""
        entry = self._running.by_id[response_id]
        self._running.resize(response_id, size)
        self._trim_events()
        self._make_room()
        if size > entry.reserved and self._unclaimed() < 0:
            raise HttpError(
                503, f"This response was ended, because background responses filled {self._full}."
            )

    def keep(self, response_id: str, stored: Stored) -> bool:
        """Takes one that has ended, unless it is too large: that must not push out all the rest."""
        self.delete(response_id)
        if stored.background:
            self._unread.put(response_id, _Entry(stored, stored.size))
            self._trim_events()
        elif stored.size <= self._unclaimed():
            self._evictable[response_id] = _Entry(stored, stored.size)
        else:
            return False
        self._make_room()
        return True

    def delete(self, response_id: str) -> None:
        self._running.pop(response_id)
        self._unread.pop(response_id)
        self._evictable.pop(response_id, None)

    def _note_read(self, response_id: str) -> None:
        if entry := self._unread.pop(response_id):
            self._evictable[response_id] = entry

    def _unclaimed(self) -> int:
        unread, expired = self._unread.by_id, time.monotonic() - _UNREAD_SECONDS
        while unread and unread[oldest := next(iter(unread))].since < expired:
            self._note_read(oldest)
        return self._limit - self._running.claim - self._unread.claim

    def _trim_events(self) -> None:
        """To resume a stream matters less than to finish a response."""
        excess = -self._unclaimed()
        for group in (self._unread, self._running):
            for response_id, entry in group.by_id.items():
                if excess <= 0:
                    return
                if entry.stored.events and entry.size > entry.reserved:
                    before = entry.claim
                    group.resize(response_id, entry.size - entry.stored.events.trim())
                    excess -= before - entry.claim

    def _make_room(self) -> None:
        room = self._limit - self._running.size - self._unread.size
        while self._evictable.currsize > max(room, 0):
            self._evictable.popitem()
