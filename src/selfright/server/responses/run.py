"""One response, from its start to its place in the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from selfright.server.failures import HttpError
from selfright.server.generation import ChatGeneration
from selfright.server.responses.reply import ResponseReply
from selfright.server.responses.store import ResponseStore, Stored


class Run:
    """Use one of `complete`, `stream` and `detach`. With no `stored`, nothing is kept."""

    def __init__(
        self,
        reply: ResponseReply,
        generation: ChatGeneration,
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
        async with aclosing(self._events()) as batches:
            async for events in batches:
                yield b"".join(events)

    def detach(self, keep_events: bool) -> None:
        stored = self._stored
        assert stored is not None
        stored.background, stored.events = True, [] if keep_events else None
        stored.peek = lambda: msgspec.json.encode(self._reply.response)
        try:
            self._store.hold(self._reply.response["id"], stored, stored.size + len(stored.json()))
        except Exception:
            self._generation.abort()
            raise

        async def run() -> None:
            async for events in self._events():
                stored.announce(events)

        # A callback, because a task that is cancelled before its first step runs none of its code.
        def ended(task: asyncio.Task[None]) -> None:
            self._generation.abort()
            stored.announce(self._reply.cancel() if task.cancelled() else [])
            stored.task = stored.peek = None
            self._keep()

        stored.task = asyncio.create_task(run())
        stored.task.add_done_callback(ended)

    async def _events(self) -> AsyncGenerator[list[bytes], None]:
        """The response is stored before its last event: a client may continue it at once."""
        try:
            async for events in self._reply.events():
                yield events
            ending = self._reply.finish()
        except Exception as error:
            ending = self._reply.fail(HttpError.of(error))
        self._keep()
        yield ending

    def _keep(self) -> None:
        if self._stored is not None:
            self._stored.response = msgspec.json.encode(self._reply.response)
            self._store.keep(self._reply.response["id"], self._stored)
