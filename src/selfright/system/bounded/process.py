"""One child process, which runs functions under limits on their time and memory."""

from __future__ import annotations

import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from selfright.system.bounded import child
from selfright.system.bounded.attempt import stop_if_abandoned
from selfright.system.bounded.child import LENGTH
from selfright.system.children import child_environment, module_command

POLL_SECONDS = 0.05
# Limits count CPU time, so that no valid job is refused because the host is busy. A slow job yields
# to the streams, and may get a tenth of a core. These bound the wait all the same.
_WALL_TIME_FACTOR = 12
_START_SECONDS = 30.0


class OutOfTime(Exception):
    pass


class OutOfMemory(Exception):
    """Or out of stack."""


class Killed(Exception):
    """From outside, which says nothing about the job."""


class Job(NamedTuple):
    """The function, its arguments and its outcome are pickled."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    seconds: float  # of CPU time
    memory: int  # bytes by which the process may grow


class Outcome(NamedTuple):
    value: Any
    error: Exception | None  # what the function raised
    seconds: float
    growth: int

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def longest_wait(seconds: float) -> float:
    return _WALL_TIME_FACTOR * seconds + _START_SECONDS


def is_bounded_child() -> bool:
    main = getattr(sys.modules.get("__main__"), "__spec__", None)
    return main is not None and main.name == child.__name__


class BoundedProcess:
    """For one thread at a time."""

    def __init__(self, niceness: int) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    module_command(child.__name__, theirs.fileno(), niceness),
                    env=child_environment(),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            except OSError:
                self._socket.close()
                raise
        self._socket.settimeout(POLL_SECONDS)
        self._polls_left = 0.0

    def run(self, job: Job, timeout: float | None = None) -> Outcome:
        """Blocks, without the GIL. If it raises, the process has ended."""
        # Counted in polls, so that time in which this process was stopped does not count.
        self._polls_left = (timeout or longest_wait(job.seconds)) / POLL_SECONDS
        try:
            sent = pickle.dumps((pickle.dumps(job[:2]), job.seconds, job.memory))
            self._transfer(self._socket.send, LENGTH.pack(len(sent)) + sent)
            reply = self._receive(*LENGTH.unpack(self._receive(LENGTH.size)))
            outcome = Outcome(*pickle.loads(reply))
            if isinstance(outcome.error, MemoryError):
                raise OutOfMemory
            return outcome
        except (OSError, EOFError):
            status = self.end()
        except BaseException:
            self.end()
            raise
        if status == -signal.SIGPROF:
            raise OutOfTime
        # Rust aborts when an allocation fails.
        raise OutOfMemory if status in (-signal.SIGABRT, -signal.SIGSEGV) else Killed(status)

    def end(self) -> int:
        self._process.kill()
        self._socket.close()
        return self._process.wait()

    def _receive(self, size: int) -> bytearray:
        received = bytearray(size)
        self._transfer(self._socket.recv_into, received)
        return received

    def _transfer(self, move: Callable[[memoryview], int], data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            stop_if_abandoned()
            try:
                moved = move(rest)
            except TimeoutError:
                self._polls_left -= 1
                if self._polls_left <= 0:
                    raise OutOfTime from None
                continue
            if not moved:
                raise EOFError
            rest = rest[moved:]
