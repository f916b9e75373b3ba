"""What a thread knows of the client that it works for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from selfright.protocol.errors import UnavailableError

_T = TypeVar("_T")
# Of CPU time in the children, for all of a request's jobs. A usual chat takes a millisecond.
_QUICK_SECONDS = 0.25


class Abandoned(BaseException):
    """The client has left. As with CancelledError, no `except Exception` should stop it."""


class NotQuick(BaseException):
    """The first attempt has used its share. The work is to be done again, in the slow pool."""


@dataclass
class Attempt:
    quick_seconds: float | None  # what is left of its share, or None in the slow pool
    abandoned: bool = False


current_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def stop_if_abandoned() -> None:
    """For a long loop in a request's thread."""
    attempt = current_attempt.get()
    if attempt is not None and attempt.abandoned:
        raise Abandoned


async def run_for_client(
    quick: Executor,
    slow: Executor,
    drained: asyncio.Future[None],
    work: Callable[..., _T],
    *arguments: Any,
) -> _T:
    """Runs `work` in a thread. Cancelling this stops any child that it is waiting for.

    Work whose children prove slow starts again in `slow`, so that it holds no thread that others
    need. It must therefore change nothing before its last bounded job. Once the server has
    `drained`, slow work is given up.
    """
    try:
        return await _run(quick, Attempt(_QUICK_SECONDS), work, arguments)
    except NotQuick:
        again = asyncio.create_task(_run(slow, Attempt(None), work, arguments))
    try:
        await asyncio.wait((again, drained), return_when=asyncio.FIRST_COMPLETED)
        if again.done():
            return again.result()
        raise UnavailableError("The server is shutting down. Send the request again.")
    finally:
        again.cancel()


async def _run(threads: Executor, attempt: Attempt, work: Callable[..., _T], arguments: Any) -> _T:
    context = copy_context()
    context.run(current_attempt.set, attempt)
    try:
        return await asyncio.wrap_future(threads.submit(context.run, work, *arguments))
    finally:
        attempt.abandoned = True
