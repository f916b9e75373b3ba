"""Runs many lines at once and writes their rows in order, in a bounded amount of memory."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from selfright.batch.input_file import Line

# Rows may run this many times further ahead than the engine is wide, so that one long reply, which
# they must wait for, does not leave it idle.
_LOOKAHEAD = 16


async def answer_in_order(
    lines: Iterator[Line],
    answer: Callable[[Line], Awaitable[bytes]],
    write: Callable[[bytes], None],
    width: int,
    max_bytes: int,
) -> None:
    """At most `width` lines run at once. None starts while lines and rows hold `max_bytes`."""
    unwritten: deque[asyncio.Task[bytes]] = deque()
    changed = asyncio.Event()
    running = held = 0

    async def run(line: Line) -> bytes:
        nonlocal running, held
        try:
            row = await answer(line)
            held += len(row) - len(line.data)
            return row
        finally:
            running -= 1
            changed.set()

    def has_room() -> bool:
        return running < width and len(unwritten) < _LOOKAHEAD * width and held < max_bytes

    try:
        while True:
            while has_room() and (line := next(lines, None)):
                running, held = running + 1, held + len(line.data)
                unwritten.append(asyncio.create_task(run(line)))
            if not unwritten:
                return
            await changed.wait()
            changed.clear()
            while unwritten and unwritten[0].done():
                row = unwritten.popleft().result()
                held -= len(row)
                write(row)
    finally:
        for task in unwritten:
            task.cancel()
        await asyncio.gather(*unwritten, return_exceptions=True)
