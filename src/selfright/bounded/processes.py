"""Runs a function in a child process, under limits on its time and memory."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from selfright.bounded import child as child_module
from selfright.bounded.attempt import NotQuick, current_attempt, stop_if_abandoned
from selfright.bounded.child import LENGTH
from selfright.children import child_environment, module_command
from selfright.errors import UnavailableError

_T = TypeVar("_T")
SLOW_LANE_WIDTH = 2
_LOOK_SECONDS = 0.05
# Limits count CPU time, so that no valid job is refused because the host is busy. A slow job yields
# to the streams, and may get a tenth of a core. These bound the wait all the same.
_WALL_TIME_FACTOR = 12
_START_SECONDS = 30.0
_QUICK_WALL_SECONDS = 5.0


class OutOfTime(Exception):
    pass


class OutOfMemory(Exception):
    """Or out of stack."""


class _Killed(Exception):
    """From outside, which says nothing about the job."""


def run_bounded(function: Callable[..., _T], *arguments: Any, seconds: float, memory: int) -> _T:
    """Returns or raises what the function does, or raises OutOfTime or OutOfMemory.

    The function, its arguments and its outcome are pickled. It blocks, without the GIL.
    """
    if _is_a_child():
        return function(*arguments)
    attempt = current_attempt.get()
    share = attempt.quick_seconds if attempt else None
    lane = _lanes["slow" if attempt and share is None else "quick"]
    patience = _WALL_TIME_FACTOR * seconds + _START_SECONDS
    is_trial = share is not None and share < seconds
    if share is not None and is_trial:
        if share <= 0:
            raise NotQuick
        seconds, patience = share, _QUICK_WALL_SECONDS
    job = pickle.dumps((pickle.dumps((function, arguments)), seconds, memory))
    try:
        value, error, used = lane.run(job, patience)
    except OutOfTime:
        if is_trial:
            raise NotQuick from None
        raise
    if attempt and share is not None:
        attempt.quick_seconds = share - used
    if isinstance(error, MemoryError):
        raise OutOfMemory
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


@atexit.register
def end_idle_children() -> None:
    for lane in _lanes.values():
        lane.end_idle()


def _is_a_child() -> bool:
    main = getattr(sys.modules.get("__main__"), "__spec__", None)
    return main is not None and main.name == child_module.__name__


class _Child:
    def __init__(self, niceness: int) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    module_command(child_module.__name__, theirs.fileno(), niceness),
                    env=child_environment(),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            except OSError:
                self._socket.close()
                raise
        self._socket.settimeout(_LOOK_SECONDS)
        self._looks_left = 0.0

    def exchange(self, job: bytes, patience: float) -> Any:
        # Counted in looks, so that time in which this process was stopped does not count.
        self._looks_left = patience / _LOOK_SECONDS
        try:
            self._transfer(self._socket.send, LENGTH.pack(len(job)) + job)
            return pickle.loads(self._receive(*LENGTH.unpack(self._receive(LENGTH.size))))
        except (OSError, EOFError):
            status = self.end()
        if status == -signal.SIGPROF:
            raise OutOfTime
        # Rust aborts when an allocation fails.
        raise OutOfMemory if status in (-signal.SIGABRT, -signal.SIGSEGV) else _Killed(status)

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
                self._looks_left -= 1
                if self._looks_left <= 0:
                    raise OutOfTime from None
                continue
            if not moved:
                raise EOFError
            rest = rest[moved:]


class _Lane:
    """Up to `width` children. They start when first needed, and wait for the next job."""

    def __init__(self, width: int, niceness: int) -> None:
        self._places = threading.Semaphore(width)
        self._niceness = niceness
        self._idle: list[_Child] = []

    def run(self, job: bytes, patience: float) -> tuple[Any, Exception | None, float]:
        while not self._places.acquire(timeout=_LOOK_SECONDS):  # each holder has a deadline
            stop_if_abandoned()
        try:
            try:
                return self._run(job, patience)
            except _Killed:
                self.end_idle()  # whoever killed it may have killed them all
                return self._run(job, patience)
        except _Killed as death:
            reason = f"it ended twice, with status {death}"
        except OSError as error:
            reason = error.strerror or str(error)
        finally:
            self._places.release()
        raise UnavailableError(
            f"The process that renders templates and checks grammars cannot run: {reason}."
        )

    def end_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().end()

    def _run(self, job: bytes, patience: float) -> tuple[Any, Exception | None, float]:
        try:
            child = self._idle.pop()
        except IndexError:
            child = _Child(self._niceness)
        worn = True
        try:
            value, error, used, worn = child.exchange(job, patience)
            return value, error, used
        finally:
            if worn:
                child.end()
            else:
                self._idle.append(child)


def _new_lanes() -> dict[str, _Lane]:
    return {"quick": _Lane(3, niceness=0), "slow": _Lane(SLOW_LANE_WIDTH, niceness=10)}


_lanes = _new_lanes()
os.register_at_fork(after_in_child=lambda: _lanes.update(_new_lanes()))
