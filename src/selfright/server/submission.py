"""The engine's work for one HTTP request: one stream for each prompt, read as one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from selfright.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from selfright.api.async_llm import OutputStream

_TURN_SECONDS = 0.005


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Submission:
    """Iterates over (prompt's index, its output, one choice of that), and keeps count as it goes.

    Whoever holds one must call `abort` in the end, finished or not.
    """

    def __init__(self, streams: Sequence[OutputStream]) -> None:
        self._streams = streams
        self._readers: list[asyncio.Task[None]] = []
        self.usage = Usage(prompt_tokens=sum(len(s.prompt_token_ids) for s in streams))

    def abort(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for stream in self._streams:
            stream.abort()

    async def __aiter__(self) -> AsyncIterator[tuple[int, RequestOutput, CompletionOutput]]:
        counted: set[int] = set()
        turn_ends = time.monotonic() + _TURN_SECONDS
        async for prompt, output in self.outputs():
            if output.num_cached_tokens is not None and prompt not in counted:
                counted.add(prompt)
                self.usage.cached_tokens += output.num_cached_tokens
            for choice in output.outputs:
                self.usage.completion_tokens += len(choice.token_ids)
                yield prompt, output, choice
                # With thousands of choices there is always more, and nothing else would run.
                if time.monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + _TURN_SECONDS

    async def outputs(self) -> AsyncIterator[tuple[int, Any]]:
        """(prompt's index, output) of any kind: a pooling request's has no choices."""
        if len(self._streams) == 1:
            async for output in self._streams[0]:
                yield 0, output
            return
        # While the queue is full, each stream merges its news instead of piling it up.
        queue: asyncio.Queue[tuple[int, Any] | Exception] = asyncio.Queue(1)

        async def read(prompt: int, stream: OutputStream) -> None:
            try:
                async for output in stream:
                    await queue.put((prompt, output))
            except Exception as error:
                await queue.put(error)

        self._readers = [asyncio.create_task(read(*pair)) for pair in enumerate(self._streams)]
        unfinished = len(self._streams)
        while unfinished:
            news = await queue.get()
            if isinstance(news, Exception):
                raise news
            unfinished -= news[1].finished
            yield news
