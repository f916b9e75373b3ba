"""What the front end says to its Ray driver and to the actors that host ranks, and how."""

from __future__ import annotations

import select
import socket
import time
from contextlib import suppress
from typing import Any

import msgspec

from selfright.frontend.processes.interface import ExitReport, Location, ProgressSnapshot
from selfright.protocol.messages import FrameReader, frame

_READ_BYTES = 1 << 16
_SILENT_NODE_SECONDS = 10


class Place(msgspec.Struct, tag=True):
    """Asks the driver for one replica's actors. It keeps them until this connection closes."""

    ranks: int
    replicas: int
    resources: dict[str, float]  # of each rank
    copies: dict[str, str | None]  # the paths that every node must have, with their digests
    environment: dict[str, str]
    seconds: float


class Endpoint(msgspec.Struct):
    """Where an actor listens. It starts its worker for the first caller that knows the secret."""

    address: str
    port: int
    secret: bytes
    location: Location


class Placed(msgspec.Struct, tag=True):
    endpoints: list[Endpoint]


class Refused(msgspec.Struct, tag=True):
    reason: str


class Started(msgspec.Struct, tag=True):
    pid: int


class ProgressUpdate(msgspec.Struct, tag=True):
    snapshot: ProgressSnapshot


class Output(msgspec.Struct, tag=True):
    line: str


class Disconnected(msgspec.Struct, tag=True):
    pass


class End(msgspec.Struct, tag=True):
    grace: float


class Ended(msgspec.Struct, tag=True):
    exit_report: ExitReport


class Connection:
    """Frames over a socket that never blocks. `kinds` is the union of what may arrive."""

    def __init__(self, channel: socket.socket, kinds: Any) -> None:
        channel.setblocking(False)
        if channel.family != socket.AF_UNIX:
            _notice_a_silent_peer(channel)
        self.socket = channel
        self.open = True
        self._unsent = bytearray()
        self._reader: FrameReader[Any] = FrameReader(kinds)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def watch(self, poller: select.poll) -> None:
        poller.register(self.socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))

    def send(self, message: Any) -> None:
        self._unsent += frame(message)
        self._flush()

    def receive(self, seconds: float = 0.0) -> list[Any]:
        """What has come, having waited up to `seconds` for something. Sends what it can too."""
        deadline = time.monotonic() + seconds
        while self.open:
            self._flush()
            try:
                data = self.socket.recv(_READ_BYTES)
                self.open = bool(data)
                if messages := list(self._reader.feed(data)):
                    return messages
            except BlockingIOError:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                poller = select.poll()
                self.watch(poller)
                poller.poll(1000 * left)
            except OSError:
                self.open = False
        return []

    def _flush(self) -> None:
        try:
            if self._unsent:
                sent = self.socket.send(self._unsent, getattr(socket, "MSG_NOSIGNAL", 0))
                del self._unsent[:sent]
        except BlockingIOError:
            pass
        except OSError:  # `receive` reports it, after the last messages
            self._unsent.clear()


def _notice_a_silent_peer(channel: socket.socket) -> None:
    """A node that loses power closes nothing, so the kernel must probe for it."""
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(AttributeError, OSError):
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENT_NODE_SECONDS // 2)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENT_NODE_SECONDS)
