"""Logging: one handler on stderr, at the level that VLLM_LOGGING_LEVEL names."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from contextvars import ContextVar

from selfright.protocol.errors import ConfigError
from selfright.system import streams

# What the lines are about: a request, by its X-Request-Id, or one of a server's several models.
# A line that is written elsewhere passes it as `extra={"subject": ...}`.
subject: ContextVar[str] = ContextVar("subject", default="")

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
# All that a terminal or a log collector would act on, but for tabs and newlines.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class _Formatter(logging.Formatter):
    """Keeps text as text: controls are escaped, and only a record's first line is unindented."""

    def format(self, record: logging.LogRecord) -> str:
        about = getattr(record, "subject", "") or subject.get()
        record.lead = f"[{about}] " if about else ""
        text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], super().format(record))
        return text.replace("\n", "\n  ")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            streams.stderr().write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)

    def handle(self, record: logging.LogRecord) -> bool:
        handled = super().handle(record)
        with suppress(OSError, ValueError):
            streams.stderr().flush()  # it may wait, so it is outside the handler's lock
        return handled


def get_logger(name: str) -> logging.Logger:
    return logging.getLogger(name if name.startswith("selfright") else f"selfright.{name}")


def configure() -> None:
    """Safe to call again. An application that has set up logging keeps its own handlers."""
    streams.replace_closed_streams()
    logger = logging.getLogger("selfright")
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").upper()
    if level and level not in _LEVELS:
        raise ConfigError(f"VLLM_LOGGING_LEVEL must be one of {', '.join(_LEVELS)}; got {level!r}.")
    if level:
        logger.setLevel(level)
    if logger.hasHandlers():
        return
    handler = _StderrHandler()
    layout = "%(levelname)s %(asctime)s %(lead)s%(message)s"
    handler.setFormatter(_Formatter(layout, "%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logger.level or logging.INFO)
