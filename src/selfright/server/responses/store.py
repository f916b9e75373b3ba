"""Responses that can be fetched or continued, within one budget of bytes.

Each holds its whole conversation, so dropping one never breaks another. All are lost at a restart.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from itertools import takewhile

from selfright.errors import UnavailableError
from selfright.server.access import caller
from selfright.server.failures import HttpError

_OVERHEAD = 512  # of an entry's objects, roughly
EVENT_OVERHEAD = 48
_BATCH_EVENTS, _LARGE_EVENT = 256, 16 * 1024


@dataclass
class Stored:
    inputs: bytes  # JSON of every item before the response's own output
    response: bytes = b""  # its JSON, once it has ended
    background: bool = False
    events: list[bytes] | None = None  # kept only if it was streamed in the background
    # While it runs in the background:
    task: asyncio.Task[None] | None = None
    peek: Callable[[], bytes] | None = None
    owner: str = ""  # the `caller` that made it
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def size(self) -> int:
        events = sum(len(event) + EVENT_OVERHEAD for event in self.events or ())
        return _OVERHEAD + len(self.inputs) + len(self.response) + events

    def json(self) -> bytes:
        return self.peek() if self.peek else self.response

    def announce(self, events: list[bytes]) -> None:
        if self.events is not None:
            self.events += events
        self._news.set()
        self._news = asyncio.Event()

    def follow(self, start: int) -> AsyncGenerator[bytes, None]:
        """The events from that sequence number on, to the end of the response."""
        assert self.events is not None
        return self._follow(self.events, start)

    async def _follow(self, events: list[bytes], start: int) -> AsyncGenerator[bytes, None]:
        while start < len(events) or self.peek:
            if start >= len(events):
                await self._news.wait()
                continue
            # Small events go together. A large one goes alone, so that it is not copied.
            ahead = events[start : start + _BATCH_EVENTS]
            batch = list(takewhile(lambda event: len(event) < _LARGE_EVENT, ahead)) or ahead[:1]
            start += len(batch)
            yield b"".join(batch)


class ResponseStore:
    """The least recently used go first. One that is still running is never dropped."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._full = f"{limit} bytes (--max-response-store-bytes)"
        self._ended: OrderedDict[str, tuple[Stored, int]] = OrderedDict()
        self._running: dict[str, tuple[Stored, int]] = {}
        self._ended_bytes = self._running_bytes = 0

    def get(self, response_id: str, param: str | None = None) -> Stored:
        """Another key's response is as one that never was."""
        stored, _ = self._running.get(response_id) or self._ended.get(response_id) or (None, 0)
        if stored is None or stored.owner != caller.get():
            raise HttpError(
                404,
                f"There is no response {response_id[:100]!r}. Responses are kept in memory until "
                f"a restart, and only the latest {self._limit} bytes of them "
                "(--max-response-store-bytes). Send the whole conversation as input instead.",
                param,
                "previous_response_not_found" if param == "previous_response_id" else None,
            )
        if response_id in self._ended:
            self._ended.move_to_end(response_id)
        return stored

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
        if self._running_bytes + size > self._limit:
            raise UnavailableError(
                f"Background responses already fill {self._full}. Try again shortly."
            )
        self._running[response_id] = (stored, 0)
        self.resize(response_id, size)

    def resize(self, response_id: str, size: int) -> None:
        """Of one that is running. Raises if there is no room for it to go on."""
        stored, before = self._running[response_id]
        if self._running_bytes - before + size > self._limit:
            raise HttpError(
                503, f"This response was ended, because background responses filled {self._full}."
            )
        self._running[response_id] = (stored, size)
        self._running_bytes += size - before
        self._make_room()

    def keep(self, response_id: str, stored: Stored) -> bool:
        """Takes one that has ended, unless it is too large: that must not push out all the rest.

        A background response has nowhere else to be read, so at most its events are given up.
        """
        self.delete(response_id)
        if stored.size > self._limit - self._running_bytes:
            if not stored.background:
                return False
            stored.events = None
        self._ended[response_id] = (stored, stored.size)
        self._ended_bytes += self._ended[response_id][1]
        self._make_room(spare=1)
        return True

    def delete(self, response_id: str) -> None:
        self._running_bytes -= self._running.pop(response_id, (None, 0))[1]
        self._ended_bytes -= self._ended.pop(response_id, (None, 0))[1]

    def _make_room(self, spare: int = 0) -> None:
        while self._ended_bytes + self._running_bytes > self._limit and len(self._ended) > spare:
            self.delete(next(iter(self._ended)))
