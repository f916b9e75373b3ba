"""How a rank waits for another: asleep, with a deadline, and visibly.

A waiting rank advances its heartbeat, but never its progress counter. So the supervisor can
tell the rank that has frozen from those that it holds up.
"""

from __future__ import annotations

import math
import os
import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from selfright.protocol.errors import ConfigError, RankLostError
from selfright.protocol.progress import ProgressPage

HEARTBEAT_SECONDS = 0.05
# Only a backstop: the supervisor finds a dead or frozen rank within seconds.
_DEFAULT_DEADLINE = 600.0
# Ranks in step arrive this close together, and waking from sleep would take as long again.
_SPIN_SECONDS = 100e-6
_SILENCE_SECONDS = 30.0


def deadline_from_environment() -> float:
    text = os.environ.get("SELFRIGHT_RANK_TIMEOUT")
    try:
        seconds = float(text) if text else _DEFAULT_DEADLINE
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 1e6:
        raise ConfigError(
            f"SELFRIGHT_RANK_TIMEOUT must be from 0.1 to 1000000 seconds; got {text!r}."
        )
    return seconds


class Waiter:
    def __init__(self, progress: ProgressPage, deadline: float) -> None:
        self.deadline = deadline  # seconds, for each wait
        self._progress = progress
        self._in_library = False
        self._heartbeat_thread: threading.Thread | None = None

    def heartbeats(self, awaited: str | None) -> Iterator[None]:
        """Yields until the deadline; the caller sleeps for up to HEARTBEAT_SECONDS each time.

        With nothing `awaited` the rank is idle, which it may be for ever. Time for which the
        whole host was paused is not counted, since the others had no chance to run either.
        """
        waited, before = 0.0, time.monotonic()
        while awaited is None or waited < self.deadline:
            yield
            self._progress.advance_heartbeat()
            now = time.monotonic()
            waited, before = waited + min(now - before, 4 * HEARTBEAT_SECONDS), now
        raise self.timeout_error(awaited)

    def until_ready(self, fd: int, awaited: str | None, events: int = select.POLLIN) -> None:
        poller = select.poll()
        poller.register(fd, events)
        spin_until = time.perf_counter() + _SPIN_SECONDS
        while time.perf_counter() < spin_until:
            if poller.poll(0):
                return
        for _ in self.heartbeats(awaited):
            if poller.poll(HEARTBEAT_SECONDS * 1000):
                return

    @contextmanager
    def in_library(self) -> Iterator[None]:
        """A thread keeps the heartbeat, around a call that blocks and has its own deadline."""
        if self._heartbeat_thread is None:
            self._heartbeat_thread = threading.Thread(
                target=self._send_heartbeats, name="heartbeat", daemon=True
            )
            self._heartbeat_thread.start()
        self._in_library = True
        try:
            yield
        finally:
            self._in_library = False

    def timeout_error(self, awaited: str) -> RankLostError:
        return RankLostError(
            f"It waited {self.deadline:g} s for {awaited}. Check the network between the ranks, "
            "or raise SELFRIGHT_RANK_TIMEOUT if one step can take that long."
        )

    def lose(self, peer: str, cause: object) -> NoReturn:
        """Waits for a while, so that the peer's own failure is the one reported."""
        until = time.monotonic() + min(_SILENCE_SECONDS, self.deadline)
        while time.monotonic() < until:
            time.sleep(HEARTBEAT_SECONDS)
            self._progress.advance_heartbeat()
        raise RankLostError(f"It lost its link to {peer}: {cause}.")

    def _send_heartbeats(self) -> NoReturn:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if self._in_library:
                self._progress.advance_heartbeat()
