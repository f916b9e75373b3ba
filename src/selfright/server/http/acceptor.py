"""Takes connections, but never so many that a new worker would find no descriptors."""

from __future__ import annotations

import asyncio
import heapq
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext

from selfright.server.http.connection import Connection
from selfright.server.http.listener import Listener
from selfright.system.log import get_logger

logger = get_logger(__name__)

# Kept from clients, for files, downloads and helper processes; and then for each rank.
_RESERVE, _RESERVE_PER_RANK = 256, 8
_BATCH = 64
_IDLE_SECONDS = 1.0  # a connection that has been quiet for less may be about to ask
_RETRY_SECONDS = 0.05
_REUSE_SECONDS = 6.0  # the OpenAI and Anthropic SDKs reuse a connection for 5


class Acceptor:
    """At the limit, the longest idle connections give way. If none is idle, new clients wait."""

    def __init__(
        self,
        listener: Listener,
        tls: SSLContext | None,
        new_connection: Callable[[], Connection],
        count_ranks: Callable[[], int],
    ) -> None:
        self._listener = listener
        self._tls = tls
        self._new_connection = new_connection
        self._count_ranks = count_ranks
        self._loop = asyncio.get_running_loop()
        self._open: set[Connection] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._warned = False

    def start(self) -> None:
        for listening in self._listener.sockets:
            listening.setblocking(False)
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def close(self) -> None:
        self._pause()
        self._listener.close()

    async def retire(self) -> None:
        """Leaves new clients to another server, and returns once ours have gone.

        To close a connection that was just used could cut off its next request.
        """
        self._pause()
        while self._open:
            before = time.monotonic() - _REUSE_SECONDS
            for connection in [each for each in self._open if each.idle_since < before]:
                connection.drop()
            await asyncio.sleep(_RETRY_SECONDS)

    def _pause(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        for listening in self._listener.sockets:
            self._loop.remove_reader(listening.fileno())

    def _accept(self, listening: socket.socket) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        reserve = min(files // 2, _RESERVE) + _RESERVE_PER_RANK * self._count_ranks()
        room = max(files - reserve, files // 8) - len(self._open)
        try:
            for _ in range(min(room, _BATCH)):
                self._adopt(listening.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # the descriptors are gone all the same
            room = 0
        if room <= 0:
            self._make_room(files)

    def _adopt(self, client: socket.socket) -> None:
        with suppress(OSError):  # it has left already
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = self._new_connection()
        self._open.add(connection)
        connection.open(client, self._tls, on_closed=lambda: self._open.discard(connection))

    def _make_room(self, files: int) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "%d connections are all that a limit of %d open files allows. Idle ones are "
                "closed, and new ones wait their turn. Raise it with `ulimit -n`.",
                len(self._open),
                files,
            )
        before = time.monotonic() - _IDLE_SECONDS
        idle = [connection for connection in self._open if connection.idle_since < before]
        for connection in heapq.nsmallest(_BATCH, idle, key=lambda each: each.idle_since):
            connection.drop()
        self._pause()
        self._retry = self._loop.call_later(_RETRY_SECONDS, self.start)
