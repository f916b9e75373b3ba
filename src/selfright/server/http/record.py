"""What is kept of one HTTP request while it is answered, for its log lines and its trace."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from selfright.server.http.failures import HttpError
from selfright.system import log

if TYPE_CHECKING:
    from asyncio import Future

    from selfright.frontend.engine import Engine
    from selfright.frontend.requests.request import Request

# uvicorn writes a line here as each reply starts. The flags that silence that silence ours too.
access_log = logging.getLogger("uvicorn.access")

_LONGEST_ID = 256
_LONGEST_REASON = 300
_MOST_KEPT = 64  # of a batch's prompts, or a beam search's steps


@dataclass
class Record:
    id: str
    is_traced: bool
    arrived_ns: int = field(default_factory=time.time_ns)
    route: str | None = None  # None for the probes and files that anybody may fetch
    status: int | None = None  # None if the client left before the reply began
    # Not the exception, whose frames would keep the whole reply in memory.
    error_status: int | None = None
    reason: str = ""
    work: list[tuple[Engine, Request]] = field(default_factory=list)
    continues_in: Future[Any] | None = None  # a background response


current_record: ContextVar[Record | None] = ContextVar("record", default=None)


def begin_record(given_id: str | None, is_traced: bool) -> Record:
    record = Record((given_id or "")[:_LONGEST_ID] or uuid.uuid4().hex, is_traced)
    current_record.set(record)
    log.subject.set(record.id)
    return record


def note_work(engine: Engine, requests: Sequence[Request]) -> None:
    if (record := current_record.get()) and record.is_traced:
        record.work += [(engine, each) for each in requests[: _MOST_KEPT - len(record.work)]]


def note_error(error: HttpError) -> HttpError:
    """Before the reply has begun, its line will give the reason. After, that needs another."""
    if record := current_record.get():
        record.error_status, record.reason = error.status, _reason(error)
        if record.status is not None:
            access_log.info("The reply ended with an error: %s", record.reason)
    return error


def _reason(error: HttpError) -> str:
    """A long report, such as a worker's, ends with its cause."""
    last_line = error.message.strip().rpartition("\n")[2]
    return last_line if len(last_line) <= _LONGEST_REASON else f"{last_line[:_LONGEST_REASON]}..."


def add_reason(line: logging.LogRecord) -> bool:
    """A filter for the access log."""
    record = current_record.get()
    if record and record.reason and line.args and tuple(line.args)[-1] == record.error_status:
        line.msg, line.args = f"{line.msg} %s", (*line.args, record.reason)
    return True
