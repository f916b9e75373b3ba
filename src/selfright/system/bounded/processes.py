"""Runs a function in one of a few shared child processes, under limits on its time and memory."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from selfright.protocol.errors import UnavailableError
from selfright.system.bounded.attempt import NotQuick, current_attempt, stop_if_abandoned
from selfright.system.bounded.process import (
    LOOK_SECONDS,
    BoundedProcess,
    Job,
    Killed,
    Outcome,
    OutOfTime,
    is_bounded_child,
)

_T = TypeVar("_T")
SLOW_LANE_WIDTH = 2
_QUICK_WALL_SECONDS = 5.0
_MOST_GROWTH = 64 << 20  # a child that a job has left larger by this much is not used again
_STAYS_SLOW_SECONDS = 30.0
_LEAST_PROOF_SECONDS = 0.1  # with less of its share left, a quick job may run out too

# When a job last outran a first attempt, and its hash: its copies need not hold up the quick lane.
_proved_slow: deque[tuple[float, int]] = deque(maxlen=64)


def run_bounded(function: Callable[..., _T], *arguments: Any, seconds: float, memory: int) -> _T:
    """Returns or raises what the function does, or raises OutOfTime or OutOfMemory."""
    if is_bounded_child():
        return function(*arguments)
    job, attempt = Job(function, arguments, seconds, memory), current_attempt.get()
    if attempt is None or attempt.quick_seconds is None:
        return cast(_T, _lanes["slow" if attempt else "quick"].run(job).result())
    share = attempt.quick_seconds
    if share <= 0:
        raise NotQuick
    try:
        job = job._replace(seconds=min(seconds, share))
        outcome = _lanes["quick"].run(job, is_first_attempt=True)
    except OutOfTime:
        raise NotQuick from None
    attempt.quick_seconds = share - outcome.seconds
    return cast(_T, outcome.result())


@atexit.register
def end_idle_children() -> None:
    for lane in _lanes.values():
        lane.end_idle()


def _is_known_slow(job: Job) -> bool:
    since = time.monotonic() - _STAYS_SLOW_SECONDS
    recent = {identity for when, identity in _proved_slow.copy() if when > since}
    return bool(recent) and _identity(job) in recent


def _identity(job: Job) -> int:
    return hash(pickle.dumps((job.function, job.arguments)))


class _Lane:
    """Up to `width` children. They start when first needed, and wait for the next job."""

    def __init__(self, width: int, niceness: int) -> None:
        self._places = threading.Semaphore(width)
        self._niceness = niceness
        self._idle: list[BoundedProcess] = []

    def run(self, job: Job, is_first_attempt: bool = False) -> Outcome:
        patience = _QUICK_WALL_SECONDS if is_first_attempt else None
        while not self._places.acquire(timeout=LOOK_SECONDS):  # each holder has a deadline
            stop_if_abandoned()
        try:
            stop_if_abandoned()
            if is_first_attempt and _is_known_slow(job):
                raise NotQuick
            try:
                return self._run(job, patience)
            except Killed:
                self.end_idle()  # whoever killed it may have killed them all
                return self._run(job, patience)
        except OutOfTime:
            if is_first_attempt and job.seconds > _LEAST_PROOF_SECONDS:
                _proved_slow.append((time.monotonic(), _identity(job)))
            raise
        except Killed as death:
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

    def _run(self, job: Job, patience: float | None) -> Outcome:
        try:
            process = self._idle.pop()
        except IndexError:
            process = BoundedProcess(self._niceness)
        outcome = process.run(job, patience)
        if outcome.growth > _MOST_GROWTH:
            process.end()
        else:
            self._idle.append(process)
        return outcome


def _new_lanes() -> dict[str, _Lane]:
    return {"quick": _Lane(3, niceness=0), "slow": _Lane(SLOW_LANE_WIDTH, niceness=10)}


_lanes = _new_lanes()
os.register_at_fork(after_in_child=lambda: _lanes.update(_new_lanes()))
