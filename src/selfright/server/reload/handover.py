"""What passes between the first process and a server that it starts.

The two may be different releases, so this changes only together with its version.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from selfright.protocol.errors import ConfigError
from selfright.server.http.listener import Listener
from selfright.server.options import ServerOptions
from selfright.server.reload.oom_preference import OomPreference

VARIABLE = "_SELFRIGHT_HANDOVER"  # holds a Handover, as JSON
VERSION = 1
READY = struct.Struct("d")  # from the new server: its --reload-timeout
RETIRE = b"q"  # to it


class Handover(msgspec.Struct, frozen=True):
    version: int
    control: int  # the descriptor of a socket to the first process
    listening: list[int]
    host: str | None  # as configured: a port of 0 stays 0
    port: int


class Successor:
    """The new server's side. It never outlives the first process."""

    accepts_while_loading = False  # the old server has the clients until then

    def __init__(self, encoded: str, options: ServerOptions) -> None:
        if msgspec.json.decode(encoded)["version"] != VERSION:
            raise ConfigError("This release cannot take over from the running one. Restart it.")
        handover = msgspec.json.decode(encoded, type=Handover)
        if (options.host, options.port) != (handover.host, handover.port):
            raise ConfigError(
                f"A reload keeps the address, but host {handover.host} and port {handover.port} "
                f"have become host {options.host} and port {options.port}. Restart the server to "
                "move it. With no --host, adding or removing the API key changes the host."
            )
        self.listener = Listener([socket.socket(fileno=fd) for fd in handover.listening])
        self._control = socket.socket(fileno=handover.control)
        self._timeout = options.reload_timeout
        self._oom_preference = OomPreference()
        self._retire: Callable[[], None] = lambda: None
        # Reloading is the first process's job. Unlike SIG_IGN, a handler is not inherited.
        signal.signal(signal.SIGHUP, lambda *_: None)
        threading.Thread(target=self._obey, name="selfright-handover", daemon=True).start()

    def note_ready(self, retire: Callable[[], None], workers: Iterable[int]) -> None:
        self._oom_preference.withdraw(workers)
        self._retire = retire
        self._control.send(READY.pack(self._timeout))

    def note_stop(self, number: int) -> None:
        """It has no other server to tell."""

    def finish(self, failure: Exception | None) -> int:
        if failure is not None:
            raise failure
        return 0

    def _obey(self) -> None:
        with suppress(OSError):
            while self._control.recv(1) == RETIRE:
                self._retire()
        os.kill(os.getpid(), signal.SIGKILL)  # as the first process must have been
