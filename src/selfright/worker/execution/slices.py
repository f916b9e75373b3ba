"""Runs an encoder a slice at a time, so that steps can go between its slices."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Generic, TypeVar

from selfright.backends.interface import Batch, Program

# A third of a smooth step, which it counts towards.
SLICE_SECONDS = 0.1

Result = TypeVar("Result")
Run = Callable[[Batch], None]


class SlicedJob(Generic[Result]):
    """`work` gets the function that runs `program`, which nothing else may run meanwhile.

    It has a thread of its own. Its Python goes on at any time, but its kernels only while
    `advance` waits, since they share their threads with the steps'. A back end that cannot pause
    does all the work in the first `advance`.
    """

    def __init__(self, program: Program, work: Callable[[Run], Result]) -> None:
        self._program = program
        self._work = work
        self._outcome: Future[Result] = Future()
        self._changed = threading.Condition()
        self._started = self._in_kernels = self._in_program = self._cancelled = False
        self._slice_end = 0.0

    def advance(self) -> bool:
        """Whether it has finished."""
        run_with_pauses = getattr(self._program, "run_with_pauses", None)
        with self._changed:
            self._slice_end = time.monotonic() + SLICE_SECONDS
            if not self._started:
                self._started = True
                if run_with_pauses is None:
                    self._do(self._program.run)
                else:
                    self._run_with_pauses = run_with_pauses
                    threading.Thread(target=self._do, args=[self._run], daemon=True).start()
            self._changed.notify_all()
            self._changed.wait_for(self._outcome.done, SLICE_SECONDS)
            self._slice_end = 0.0
            # A kernel that never pauses is a hang like any other, which the supervisor ends.
            self._changed.wait_for(lambda: not self._in_kernels)
        return self._outcome.done()

    def result(self) -> Result:
        """Of a job that has finished. Raises what `work` raised."""
        return self._outcome.result(0)

    def cancel(self) -> None:
        """The program is free when this returns."""
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._in_program)

    def _do(self, run: Run) -> None:
        try:
            self._outcome.set_result(self._work(run))
        except Exception as error:
            self._outcome.set_exception(error)
        with self._changed:
            self._changed.notify_all()

    def _run(self, batch: Batch) -> None:
        try:
            self._pause()
            self._run_with_pauses(batch, self._pause)
        finally:
            with self._changed:
                self._in_kernels = self._in_program = False
                self._changed.notify_all()

    def _pause(self) -> None:
        with self._changed:
            while not self._cancelled and time.monotonic() >= self._slice_end:
                self._in_kernels = False
                self._changed.notify_all()
                self._changed.wait()
            if self._cancelled:
                raise CancelledError
            self._in_kernels = self._in_program = True
