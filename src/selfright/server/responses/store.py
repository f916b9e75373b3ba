"""Responses that can be fetched or continued, within one budget of bytes.

Each holds its whole conversation, so dropping one never breaks another. All are lost at a restart.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from selfright.errors import UnavailableError
from selfright.server.failures import HttpError

_OVERHEAD = 512  # of an entry's objects, roughly
_EVENT_OVERHEAD = 48


@dataclass
class Stored:
    inputs: bytes  # JSON of every item before the response's own output
    response: bytes = b""  # its JSON, once it has ended
    background: bool = False
    events: list[bytes] | None = None  # kept only if it was streamed in the background
    # While it runs in the background:
    task: asyncio.Task[None] | None = None
    peek: Callable[[], bytes] | None = None
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def size(self) -> int:
        events = sum(len(event) + _EVENT_OVERHEAD for event in self.events or ())
        return _OVERHEAD + len(self.inputs) + len(self.response) + events

    def json(self) -> bytes:
        return self.peek() if self.peek else self.response

    def announce(self, events: list[bytes]) -> None:
        if self.events is not None:
            self.events += events
        self._news.set()
        self._news = asyncio.Event()

    async def follow(self, start: int) -> AsyncGenerator[bytes, None]:
        """The events from that sequence number on, to the end of the response."""
        assert self.events is not None
        while True:
            if start < len(self.events):
                batch = self.events[start : start + 256]
                start += len(batch)
                yield b"".join(batch)
            elif self.peek:
                await self._news.wait()
            else:
                return


class ResponseStore:
    """The least recently used go first. One that is still running is never dropped."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ended: OrderedDict[str, tuple[Stored, int]] = OrderedDict()
        self._running: dict[str, tuple[Stored, int]] = {}
        self._ended_bytes = self._running_bytes = 0

    def get(self, response_id: str, param: str | None = None) -> Stored:
        if response_id in self._running:
            return self._running[response_id][0]
        if response_id not in self._ended:
            raise HttpError(
                404,
                f"There is no response {response_id[:100]!r}. Responses are kept in memory until "
                f"a restart, and only the latest {self._limit} bytes of them "
                "(--max-response-store-bytes). Send the whole conversation as input instead.",
                param,
                "previous_response_not_found" if param == "previous_response_id" else None,
            )
        self._ended.move_to_end(response_id)
        return self._ended[response_id][0]

    def hold(self, response_id: str, stored: Stored, size: int) -> None:
        """Makes room for one that starts in the background."""
        if self._running_bytes + size > self._limit:
            full = f"{self._limit} bytes (--max-response-store-bytes)"
            if size > self._limit:
                raise HttpError(400, f"A background response must fit in {full}.", "background")
            raise UnavailableError(f"Background responses already fill {full}. Try again shortly.")
        self._running[response_id] = (stored, size)
        self._running_bytes += size
        self._make_room()

    def keep(self, response_id: str, stored: Stored) -> None:
        """Takes one that has ended, unless it is too large: that must not push out all the rest."""
        self.delete(response_id)
        if (size := stored.size) <= self._limit - self._running_bytes:
            self._ended[response_id] = (stored, size)
            self._ended_bytes += size
            self._make_room()

    def delete(self, response_id: str) -> None:
        self._running_bytes -= self._running.pop(response_id, (None, 0))[1]
        self._ended_bytes -= self._ended.pop(response_id, (None, 0))[1]

    def _make_room(self) -> None:
        while self._ended_bytes + self._running_bytes > self._limit:
            self.delete(next(iter(self._ended)))
