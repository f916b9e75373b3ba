"""The standard streams, made safe: they may be closed, full, or a pipe that nobody reads."""

from __future__ import annotations

import atexit
import io
import os
import re
import select
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import TextIO, cast

_KEPT_BYTES = 2**20
_FLUSH_SECONDS = 1.0
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """A model's or a server's words must not be able to drive the terminal."""
    return _CONTROLS.sub("", text)


def replace_closed_streams() -> None:
    """Else our next socket would be number 0, 1 or 2, where children and libraries write.

    Python's own objects are then None, on which the hub's progress bars fail with a lock held.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))  # noqa: SIM115


def take_over(stdout_is_a_log: bool) -> None:
    """For our own commands: whatever then prints to a log can neither wait nor fail."""
    replace_closed_streams()
    sys.stderr = stderr()
    if stdout_is_a_log:
        sys.stdout = cast(TextIO, _stdout)


def stderr() -> TextIO:
    """Looks sys.stderr up each time, because notebooks and test runners replace it."""
    replaced = sys.stderr is not None and sys.stderr is not sys.__stderr__
    return sys.stderr if replaced else cast(TextIO, _stderr)


def dropped_lines() -> int:
    return _stdout.dropped + _stderr.dropped


@atexit.register
def wait_for_logs() -> None:
    _stdout.wait()
    _stderr.wait()


class _LogStream(io.TextIOBase):
    """A thread does the writing. If it falls behind, the oldest text goes: a cause comes last."""

    encoding = getattr(sys.__stderr__, "encoding", "utf-8")
    errors = "backslashreplace"

    def __init__(self, descriptor: int, original: TextIO | None) -> None:
        self._descriptor = descriptor
        # If the process began without it, the descriptor may now be any file of the program's.
        self._absent = original is None
        self.reset()

    def reset(self) -> None:
        self.dropped = 0
        self._announced = 0  # of those dropped
        self._pieces: deque[bytes] = deque()
        self._size = 0
        self._writing = False
        self._stalled = False  # a flush has given up, and the writer has not caught up since
        self._changed = threading.Condition()  # reentrant, for finalizers and signal handlers
        self._writer: threading.Thread | None = None

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if self._absent or sys.is_finalizing():
            return len(text)
        piece = text.encode(self.encoding, self.errors)
        with self._changed:
            while self._pieces and self._size + len(piece) > _KEPT_BYTES:
                self.dropped += self._take().count(b"\n")
            self._pieces.append(piece)
            self._size += len(piece)
            self._changed.notify_all()
            if self._writer is None:
                self._writer = threading.Thread(target=self._run, name="selfright-log", daemon=True)
                with suppress(RuntimeError):  # the interpreter is exiting
                    self._writer.start()
        return len(text)

    def flush(self) -> None:
        """A script waits, so that its own output stays in order. What serves others never does."""
        loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", lambda: None)()
        if loop is None and threading.current_thread() is threading.main_thread():
            self.wait()

    def wait(self) -> None:
        if sys.is_finalizing():  # the writer can no longer run, and may hold the lock
            return
        with self._changed:
            if not self._stalled:
                self._stalled = not self._changed.wait_for(self._caught_up, _FLUSH_SECONDS)

    def _caught_up(self) -> bool:
        return not (self._pieces or self._writing)

    def _take(self) -> bytes:
        piece = self._pieces.popleft()
        self._size -= len(piece)
        return piece

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                if not self._pieces:
                    self._stalled = False
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._pieces)
                self._writing = True
                text = b"".join([self._take() for _ in range(len(self._pieces))])
                missed = self.dropped - self._announced
            notice = b"WARNING %d log lines were dropped: this stream did not take them.\n"
            try:
                _write_all(self._descriptor, (notice % missed if missed else b"") + text)
                self._announced += missed
            except OSError:
                with self._changed:
                    self.dropped += text.count(b"\n")


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
            select.select([], [descriptor], [])


_stdout, _stderr = _LogStream(1, sys.__stdout__), _LogStream(2, sys.__stderr__)
os.register_at_fork(after_in_child=_stdout.reset)
os.register_at_fork(after_in_child=_stderr.reset)
