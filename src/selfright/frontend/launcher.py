"""Starts a worker process, talks to it without blocking, and makes sure that it ends."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

from selfright import host
from selfright.log import get_logger
from selfright.messages import FrameReader, FromWorker, ToWorker, frame
from selfright.progress import ProgressPage

logger = get_logger(__name__)

_READ_BYTES = 1 << 16
_KEPT_LINES = 24
_LONGEST_LINE = 2000
_KILL_SECONDS = 5.0
_OOM_MEMORY_SECONDS = 10.0

# As -m, but the working folder stays off the path: it may be a checkpoint's, with Python files.
_RUN_MODULE = (
    ("-P", "-m")
    if sys.version_info >= (3, 11)
    else (
        "-c",
        "import sys; sys.path = [entry for entry in sys.path if entry]; import runpy; "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)",
    )
)

_workers: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()


def worker_environment() -> dict[str, str]:
    """Taken once, so that every replacement starts as the first worker did."""
    paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    return os.environ | {
        # The worker finds the modules that we find.
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, paths))),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        # numpy's BLAS is never used, and its idle threads would spin on the kernels' cores.
        # These outrank OMP_NUM_THREADS, which is the user's and stays as it is.
        "OPENBLAS_NUM_THREADS": "1",
        "VECLIB_MAXIMUM_THREADS": "1",
    }


class WorkerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.started_at = time.monotonic()
        self._oom_kills = deque([host.oom_kills() or 0], maxlen=2)
        self._oom_kills_read_at = self.started_at
        self.last_output: deque[str] = deque(maxlen=_KEPT_LINES)
        self.output_open = True
        self._partial_line = b""
        self._unsent = bytearray()
        self._reader: FrameReader[FromWorker] = FrameReader(FromWorker)
        with ExitStack() as theirs, ExitStack() as ours:
            self.progress = ProgressPage.create()
            ours.callback(self.progress.close)
            self.socket, their_socket = _pair(ours, theirs)
            self.socket.setblocking(False)
            their_lifeline, self._lifeline = _pipe(theirs, ours)
            self.output, their_output = _pipe(ours, theirs)
            os.set_blocking(self.output.fileno(), False)
            inherited = (their_socket.fileno(), self.progress.fd)
            self._process = subprocess.Popen(
                [sys.executable, *_RUN_MODULE, "selfright.engine.worker", *map(str, inherited)],
                stdin=their_lifeline,
                stdout=their_output,
                stderr=their_output,
                pass_fds=inherited,
                env=environment,
                **_own_process_group(),
            )
            _kill_on_hangup(their_lifeline.fileno(), self.pid)
            self._resources = ours.pop_all()
        _workers.add(self)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP holds it."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except (AttributeError, OSError):
            return False

    @property
    def oom_killer_struck(self) -> bool:
        """Whether the kernel has lately killed a process here for want of memory."""
        return (host.oom_kills() or 0) > self._oom_kills[0]

    def forget_old_oom_kills(self, now: float) -> None:
        """Those that it outlived were of others. The newest reading may already count its own."""
        if now - self._oom_kills_read_at >= _OOM_MEMORY_SECONDS:
            self._oom_kills.append(host.oom_kills() or 0)
            self._oom_kills_read_at = now

    def send(self, message: ToWorker) -> None:
        self._unsent += frame(message)
        self.flush()

    def flush(self) -> None:
        if not self._unsent:
            return
        try:
            del self._unsent[: self.socket.send(self._unsent, getattr(socket, "MSG_NOSIGNAL", 0))]
        except BlockingIOError:
            pass
        except OSError:  # it is dead, which `receive` will report after its last messages
            self._unsent.clear()

    def receive(self) -> list[FromWorker] | None:
        """The messages that have arrived, or None once the worker has hung up."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            return None
        return list(self._reader.feed(data)) if data else None

    def read_output(self) -> bool:
        """Logs what the worker has printed, and keeps the end of it. False if there was none."""
        data = self.output.read(_READ_BYTES)
        if data is None:
            return False
        self.output_open = bool(data)
        *lines, rest = (self._partial_line + (data or b"\n")).split(b"\n")
        self._partial_line = rest[:_LONGEST_LINE]
        for line in filter(bytes.strip, lines):
            self.last_output.append(line[:_LONGEST_LINE].decode(errors="replace").rstrip())
            logger.info("Worker %d: %s", self.pid, self.last_output[-1])
        return self.output_open

    def end(self, grace: float = 0.0) -> int | None:
        """Its exit status if it ends by itself within `grace` seconds. If not, it is killed."""
        try:
            status = self._process.wait(grace)
        except subprocess.TimeoutExpired:
            status = None
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in the kernel: it goes when it can
                self._process.wait(_KILL_SECONDS)
        for _ in range(16):  # more than a pipe holds; a descendant might write for ever
            if not self.read_output():
                break
        return status

    def close(self) -> None:
        self.end()
        self._resources.close()


def _pair(first: ExitStack, second: ExitStack) -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair()
    return first.enter_context(one), second.enter_context(other)


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[Any, Any]:
    read_end, write_end = os.pipe()
    return (
        reader.enter_context(os.fdopen(read_end, "rb", buffering=0)),
        writer.enter_context(os.fdopen(write_end, "wb", buffering=0)),
    )


def _own_process_group() -> dict[str, Any]:
    """Ctrl-C, or SIGTERM to our group, must reach only us: the worker is needed for the drain."""
    return {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}


def _kill_on_hangup(pipe: int, group: int) -> None:
    """Has Linux send SIGKILL to the group when the pipe's other end closes, as it does if we die.

    That needs no help from the worker, which may be stopped or deep in a kernel, and unlike
    PR_SET_PDEATHSIG it does not fire when the thread that started the worker ends. Where it
    cannot be had, the worker still exits on finding its socket closed.
    """
    with suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _let_go_after_fork() -> None:
    """A fork of the user's script must not keep our workers alive once we are gone."""
    for worker in _workers:
        worker._lifeline.close()


os.register_at_fork(after_in_child=_let_go_after_fork)
