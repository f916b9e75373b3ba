"""Runs many lines at once and writes their rows in order, in a bounded amount of memory."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from selfright.server.batches.input_file import Line

# Rows may run this many times further ahead than the engine is wide, so that one long reply, which
# they must wait for, does not leave it idle.
_LOOKAHEAD = 16


class _Backpressure:
    """Counts the work in progress. The reader waits on it, and the event loop frees it."""

    def __init__(self, width: int, max_bytes: int) -> None:
        self._width, self._max_bytes = width, max_bytes
        self._running = self._unwritten = self._held = 0
        self._closed = False
        self._changed = threading.Condition()

    def wait(self) -> bool:
        """False once the job has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._is_free())
            return not self._closed

    def add(self, running: int = 0, unwritten: int = 0, held: int = 0) -> None:
        with self._changed:
            self._running += running
            self._unwritten += unwritten
            self._held += held
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _is_free(self) -> bool:
        return (
            self._running < self._width
            and self._unwritten < _LOOKAHEAD * self._width
            and self._held < self._max_bytes
        )


async def answer_in_order(
    lines: Iterator[Line],
    answer: Callable[[Line], Awaitable[bytes]],
    write: Callable[[bytes], None],
    width: int,
    max_bytes: int,
) -> None:
    """At most `width` lines run at once. None starts while lines and rows hold `max_bytes`."""
    loop, backpressure = asyncio.get_running_loop(), _Backpressure(width, max_bytes)
    unwritten: deque[asyncio.Task[bytes]] = deque()
    changed = asyncio.Event()
    reading = True
    unreadable: Exception | None = None

    async def run(line: Line) -> bytes:
        try:
            row = await answer(line)
            backpressure.add(running=-1, held=len(row) - len(line.data))
            return row
        finally:
            changed.set()

    def start(line: Line) -> None:
        if reading:
            unwritten.append(asyncio.create_task(run(line)))

    def end_input(error: Exception | None) -> None:
        nonlocal reading, unreadable
        reading, unreadable = False, error
        changed.set()

    def read() -> None:
        failure = None
        try:
            while backpressure.wait() and (line := next(lines, None)):
                backpressure.add(running=1, unwritten=1, held=len(line.data))
                loop.call_soon_threadsafe(start, line)
        except Exception as error:
            failure = error
        with suppress(RuntimeError):  # the job has failed, and its loop is closed
            loop.call_soon_threadsafe(end_input, failure)

    # A pipe may stay silent for ever, so neither the event loop nor the exit waits for this thread.
    threading.Thread(target=read, name="selfright-batch-input", daemon=True).start()
    try:
        while reading or unwritten:
            await changed.wait()
            changed.clear()
            while unwritten and unwritten[0].done():
                row = unwritten.popleft().result()
                write(row)
                backpressure.add(unwritten=-1, held=-len(row))
        if unreadable:
            raise unreadable
    finally:
        reading = False
        backpressure.close()
        for task in unwritten:
            task.cancel()
        await asyncio.gather(*unwritten, return_exceptions=True)
