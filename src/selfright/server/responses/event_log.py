"""The events of a streamed background response, kept so that its stream can be resumed."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from itertools import takewhile

from selfright.protocol.errors import RequestError

_EVENT_OVERHEAD = 48
_BATCH_EVENTS, _LARGE_EVENT = 256, 16 * 1024


class EventLog:
    def __init__(self) -> None:
        self.size = 0
        self._events: list[bytes] = []
        self._first = 0  # the sequence number of _events[0]
        self._due: dict[object, int] = {}  # each open stream's next sequence number
        self._ended = False
        self._news = asyncio.Event()

    def extend(self, events: list[bytes]) -> None:
        self._events += events
        self.size += _size_of(events)
        self._news.set()
        self._news = asyncio.Event()

    def end(self) -> None:
        self._ended = True
        self._news.set()

    def trim(self) -> int:
        """Drops what no open stream has yet to send, and returns the bytes that this frees."""
        count = min([len(self._events), *(due - self._first for due in self._due.values())])
        freed = _size_of(self._events[:count])
        del self._events[:count]
        self._first += count
        self.size -= freed
        return freed

    def check_kept(self, start: int) -> None:
        if start < self._first:
            raise RequestError(
                f"The events before number {self._first} made way for other output "
                "(--max-response-store-bytes). Fetch the response without stream.",
                "starting_after",
            )

    async def follow(self, start: int) -> AsyncGenerator[bytes, None]:
        """From that sequence number on, to the end of the response."""
        self.check_kept(start)
        stream = object()
        try:
            while True:
                self._due[stream], at = start, start - self._first
                if ahead := self._events[at : at + _BATCH_EVENTS]:
                    # Small events go together. A large one goes alone, so that it is not copied.
                    small = takewhile(lambda event: len(event) < _LARGE_EVENT, ahead)
                    batch = list(small) or ahead[:1]
                    start += len(batch)
                    yield b"".join(batch)
                elif self._ended:
                    return
                else:
                    await self._news.wait()
        finally:
            del self._due[stream]


def _size_of(events: list[bytes]) -> int:
    return sum(map(len, events)) + _EVENT_OVERHEAD * len(events)
