"""The last resort of a process that has to end, whatever its threads are stuck in."""

from __future__ import annotations

import faulthandler
import math
import os
import sys
import threading
import time
import traceback

from selfright.system import streams
from selfright.system.log import get_logger

logger = get_logger(__name__)

_REPORT_SECONDS = 1.5
_due = math.inf


def exit_within(seconds: float, status: int | None = None) -> None:
    """The earliest such deadline holds. With no status, to reach it is a failure, and is logged.

    A worker needs no signal: it is killed when its front end is gone.
    """
    global _due
    if time.monotonic() + seconds >= _due:
        return
    _due = time.monotonic() + seconds
    # This timer needs no interpreter, which native code may be holding. Its own text is not wanted.
    faulthandler.dump_traceback_later(seconds + _REPORT_SECONDS, exit=True, file=_NOWHERE)
    timer = threading.Timer(seconds, _exit, [status])
    timer.daemon = True
    timer.start()


def _exit(status: int | None) -> None:
    if status is None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame, limit=6))
        logger.error("%sThe server did not stop in time, and is ended. It was stuck above.", stack)
    streams.wait_for_logs()
    os._exit(1 if status is None else status)


_NOWHERE = os.open(os.devnull, os.O_WRONLY)
