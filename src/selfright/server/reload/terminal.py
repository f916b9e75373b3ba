"""Tells the SIGHUP of a terminal that has gone from one that asks for a reload."""

from __future__ import annotations

import math
import os
import select
import threading
import time
from collections.abc import Callable

# A shell passes the signal on just before or after its terminal goes. A job that it left running
# gets none, and may be sent one days later.
_TOGETHER_SECONDS = 5.0


class Terminal:
    def __init__(self, on_lost: Callable[[], None]) -> None:
        descriptor = _open()
        self._lost_at = -math.inf if descriptor is None else None
        if descriptor is not None:
            threading.Thread(
                target=self._watch, args=(descriptor, on_lost), name="selfright-tty", daemon=True
            ).start()

    def hung_up_around(self, moment: float) -> bool:
        if self._lost_at is None:
            if (descriptor := _open()) is not None:
                os.close(descriptor)
                return False
            self._lost_at = time.monotonic()
        return abs(self._lost_at - moment) < _TOGETHER_SECONDS

    def _watch(self, descriptor: int, on_lost: Callable[[], None]) -> None:
        poller = select.poll()
        poller.register(descriptor, select.POLLHUP)
        poller.poll()
        self._lost_at = self._lost_at or time.monotonic()
        os.close(descriptor)
        on_lost()


def _open() -> int | None:
    try:
        return os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
