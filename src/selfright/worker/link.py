"""A worker's end of the socket to its supervisor."""

from __future__ import annotations

import math
import os
import select
import socket
import threading
import time
from typing import NoReturn

from selfright.protocol.framing import FramedSocket
from selfright.protocol.messages import Failed, Fault, FromWorker, ToWorker

# A message can be far larger than the socket's buffer. Between two steps, the worker waits this
# long for each further part of one, and reads for at most that long.
_PART_SECONDS = 0.01
_READING_SECONDS = 0.1


def exit_now(status: int) -> NoReturn:
    """From any thread: there is nothing to save, and a step may be under way."""
    os._exit(status)


class Link:
    """The caller does the reading, since each thread that a request wakes adds to its latency.

    A thread waits only for the socket's end, which is then noticed whatever the worker is doing.
    """

    def __init__(self, fd: int) -> None:
        self._connection = FramedSocket[ToWorker](socket.socket(fileno=fd), ToWorker)
        threading.Thread(target=self._exit_at_hangup, name="link", daemon=True).start()

    def send(self, message: FromWorker) -> None:
        self._connection.send(message)
        while self._connection.has_unsent:
            self._wait_for(select.POLLOUT, math.inf)
            self._connection.flush()

    def fail(self, fault: Fault) -> NoReturn:
        self.send(Failed(fault))
        exit_now(1)

    def receive(self, timeout: float = math.inf) -> list[ToWorker]:
        """All that has arrived. Waits up to `timeout` for the first."""
        connection, messages = self._connection, list[ToWorker]()
        deadline = time.monotonic() + timeout
        stop_reading = deadline + _READING_SECONDS
        while True:
            wait = 0.0 if messages else max(deadline - time.monotonic(), 0)
            if not self._wait_for(select.POLLIN, max(wait, _PART_SECONDS * connection.is_amid)):
                return messages
            if (arrived := connection.read()) and not messages:
                stop_reading = time.monotonic() + _READING_SECONDS
            messages += arrived
            if not connection.open:
                exit_now(0)
            if time.monotonic() > stop_reading:
                return messages

    def _wait_for(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._connection.socket, event)
        return bool(poller.poll(None if seconds == math.inf else 1000 * seconds))

    def _exit_at_hangup(self) -> None:
        self._wait_for(select.POLLHUP, math.inf)
        exit_now(0)
