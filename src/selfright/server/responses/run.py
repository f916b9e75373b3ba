"""One response, from its start to its place in the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from selfright.server.generation import Generation
from selfright.server.http.failures import HttpError
from selfright.server.http.record import note_error
from selfright.server.responses.event_log import EventLog
from selfright.server.responses.reply import ResponseReply
from selfright.server.responses.store import ResponseStore, Stored

# A response's output is held this many times when it ends: as objects and as JSON, and if its
# events are kept, in the four that close its text, its part, its item and itself.
_COPIES, _COPIES_WITH_EVENTS = 2, 6
# Typical sizes in JSON, for the estimate that is made at the start.
_LOGPROB_BYTES, _DELTA_BYTES = 80, 256


class Run:
    """Use one of `complete`, `stream` and `detach`. With no `stored`, nothing is kept."""

    def __init__(
        self,
        reply: ResponseReply,
        generation: Generation,
        store: ResponseStore,
        stored: Stored | None,
    ) -> None:
        self._reply, self._generation = reply, generation
        self._store, self._stored = store, stored

    async def complete(self) -> None:
        try:
            async for _ in self._reply.events():
                pass
        finally:
            self._generation.abort()
        self._keep()

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """The response is stored before its last event: a client may continue it at once."""
        try:
            async with aclosing(self._reply.events()) as batches:
                async for events in batches:
                    yield b"".join(events)
        except Exception as error:
            ending = self._reply.fail(note_error(HttpError.of(error)))
            self._keep()
        else:
            self._keep()
            ending = self._reply.finish()
        yield b"".join(ending)

    def detach(self, keep_events: bool, tokens: int) -> None:
        """`tokens` is how many were asked for, if any."""
        stored, name = self._stored, self._reply.response["id"]
        assert stored is not None
        stored.background, stored.events = True, EventLog() if keep_events else None
        stored.peek = lambda: msgspec.json.encode(self._reply.response)
        footprint = _Footprint(stored)
        try:
            expected = footprint.estimate(tokens, self._generation.params.logprobs)
            self._store.hold(name, stored, footprint.size, expected)
        except Exception:
            self._generation.abort()
            raise

        async def run() -> None:
            try:
                async with aclosing(self._reply.events()) as batches:
                    async for events in batches:
                        stored.announce(events)
                        if self._reply.running:
                            self._store.resize(name, footprint.after(events))
                stored.announce(self._reply.finish())
            except Exception as error:
                stored.announce(self._reply.fail(note_error(HttpError.of(error))))

        # A callback, because a task that is cancelled before its first step runs none of its code.
        def ended(task: asyncio.Task[None]) -> None:
            self._generation.abort()
            stored.announce(self._reply.cancel() if task.cancelled() else [])
            if stored.events:
                stored.events.end()
            stored.task = stored.peek = None
            self._keep()

        stored.task = asyncio.create_task(run())
        stored.task.add_done_callback(ended)

    def _keep(self) -> None:
        """One that the store has no room for says so, with `store` false."""
        if self._stored is not None:
            response = self._reply.response
            self._stored.response = msgspec.json.encode(response)
            response["store"] = self._store.keep(response["id"], self._stored)


class _Footprint:
    """The bytes that a running background response would hold if it ended now."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._keeps_events = stored.events is not None
        self._copies = _COPIES_WITH_EVENTS if self._keeps_events else _COPIES
        self._measured = len(stored.json())
        self._since = 0  # bytes of events since then: the response has grown by no more

    @property
    def size(self) -> int:
        return self._stored.size + self._copies * (self._measured + self._since)

    def estimate(self, tokens: int, top_logprobs: int | None) -> int:
        """Text alone seldom fills the store, and a limit on tokens is often far from reached."""
        if top_logprobs is None:
            return self.size
        output = (1 + top_logprobs) * _LOGPROB_BYTES
        event = _DELTA_BYTES + output if self._keeps_events else 0
        return self.size + tokens * (self._copies * output + event)

    def after(self, events: list[bytes]) -> int:
        self._since += sum(map(len, events))
        if self._since > self._measured // 16:  # so that measuring costs a constant for each byte
            self._measured, self._since = len(self._stored.json()), 0
        return self.size
