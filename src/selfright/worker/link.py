"""A worker's end of the socket to its supervisor."""

from __future__ import annotations

import os
import select
import selectors
import socket
import threading
import time
from collections import deque
from typing import NoReturn

from selfright.protocol.framing import FramedSocket
from selfright.protocol.messages import Failed, Fault, FromWorker, ToWorker


def exit_now(status: int) -> NoReturn:
    """From any thread: there is nothing to save, and a step may be under way."""
    os._exit(status)


class Link:
    """While the worker is busy, a thread reads the socket, and so notices its end at any time.

    An idle worker reads for itself: each thread that a request wakes adds to its latency.
    """

    def __init__(self, fd: int) -> None:
        self._connection = FramedSocket[ToWorker](socket.socket(fileno=fd), ToWorker)
        self._inbox: deque[ToWorker | Exception] = deque()
        self._reading = threading.Lock()
        self._thread_waits_on = selectors.DefaultSelector()  # it can change while the thread waits
        self._thread_waits_on.register(fd, selectors.EVENT_READ)
        threading.Thread(target=self._read_in_background, name="link", daemon=True).start()

    def send(self, message: FromWorker) -> None:
        self._connection.send(message)
        while self._connection.has_unsent:
            self._wait_for(select.POLLOUT, None)
            self._connection.flush()

    def fail(self, fault: Fault) -> NoReturn:
        self.send(Failed(fault))
        exit_now(1)

    def receive(self, timeout: float | None) -> list[ToWorker]:
        """All that has arrived. Waits up to `timeout` for the first."""
        if timeout != 0 and not self._inbox:
            self._read_until_one_arrives(None if timeout is None else time.monotonic() + timeout)
        messages = []
        while self._inbox:
            if isinstance(message := self._inbox.popleft(), Exception):
                raise message
            messages.append(message)
        return messages

    def _read_until_one_arrives(self, deadline: float | None) -> None:
        key = self._thread_waits_on.unregister(self._connection.socket.fileno())
        with self._reading:
            while not self._inbox and self._wait_for(select.POLLIN, deadline):
                self._read()
        self._thread_waits_on.register(key.fd, key.events)

    def _read_in_background(self) -> None:
        while True:
            self._thread_waits_on.select()
            with self._reading:
                self._read()

    def _read(self) -> None:
        try:
            self._inbox.extend(self._connection.read())
        except Exception as error:
            self._inbox.append(error)
        if not self._connection.open:
            exit_now(0)

    def _wait_for(self, event: int, deadline: float | None) -> bool:
        poller = select.poll()
        poller.register(self._connection.socket, event)
        milliseconds = None if deadline is None else 1000 * max(deadline - time.monotonic(), 0)
        return bool(poller.poll(milliseconds))
