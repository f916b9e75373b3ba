"""Takes one batch from where it stands to its end."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec

from selfright.protocol.errors import ConfigError
from selfright.server.batches.entries import (
    call_without_client,
    entry_body,
    entry_endpoint,
    parse_entry,
    refusal_fields,
)
from selfright.server.batches.input_file import Line, read_lines
from selfright.server.batches.objects import Batch, BatchError, BatchErrors, File, Status
from selfright.server.batches.store import Job, Result, Store
from selfright.server.batches.validation import InputCheck
from selfright.server.http.access import caller
from selfright.server.http.failures import HttpError
from selfright.server.models.interface import Models
from selfright.server.threads import in_background, in_thread
from selfright.system.log import get_logger

logger = get_logger(__name__)

_READ_LINES, _READ_BYTES = 64, 2**20  # in one visit to a thread
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class EarlyEnd:
    status: Status
    error: BatchError  # for each line that has no result


class _Reply(msgspec.Struct):
    usage: dict[str, Any] | None = None


class BatchRun:
    def __init__(self, models: Models, store: Store, job: Job, places: asyncio.Semaphore) -> None:
        """Each running line holds one of `places`, which all batches share."""
        self._models, self._store, self._job, self._places = models, store, job, places
        self._batch = job.batch
        self._input = store.path(job.batch.input_file_id)
        self._early_end: EarlyEnd | None = None
        self._answering: asyncio.Task[None] | None = None

    def end_early(self, how: EarlyEnd) -> None:
        if self._early_end is None:
            self._early_end = how
            if self._answering is not None:
                self._answering.cancel()

    async def to_end(self) -> None:
        """If it is cancelled or fails, another run can carry on from what is stored."""
        # With a salt of its own, no live request ever waits for a page that a batch is computing.
        caller.set(f"batch {self._job.owner}")
        in_background.set(True)
        try:
            status, errors = await self._work()
        except ConfigError as error:  # the input cannot be read at all
            message = str(error).replace(str(self._input), self._batch.input_file_id)
            status, errors = "failed", [BatchError("invalid_file", message)]
        await asyncio.to_thread(self._finish, status, errors)

    async def _work(self) -> tuple[Status, list[BatchError]]:
        if not self._batch.request_counts.total and (errors := await self._validate()):
            return "failed", errors
        if self._early_end is None:
            self._answering = asyncio.create_task(self._answer_all())
            try:
                await asyncio.wait([self._answering])
            finally:
                self._answering.cancel()
            if not self._answering.cancelled():
                self._answering.result()
        end = self._early_end
        if end is not None and await self._fail_unanswered(end.error):
            return end.status, [end.error] if end.status == "failed" else []
        return "completed", []

    async def _validate(self) -> list[BatchError]:
        check = InputCheck(self._batch, self._input, self._models.options)
        async for _ in _read_in_thread(check.checked_lines()):
            pass
        if not check.errors:
            if check.first_model in self._models.names:
                self._batch.model = self._models.find(check.first_model).name
            await asyncio.to_thread(self._store.begin, self._batch, check.total)
        return check.errors

    async def _unanswered(self) -> AsyncIterator[list[Line]]:
        answered = await asyncio.to_thread(self._store.answered_lines, self._batch.id)
        lines = read_lines(str(self._input), self._models.options.max_body_bytes)
        async for some in _read_in_thread(lines):
            yield [line for line in some if line.index not in answered]

    async def _answer_all(self) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            async for lines in self._unanswered():
                for line in lines:
                    await self._places.acquire()
                    running.add(task := asyncio.create_task(self._answer(line)))
                    task.add_done_callback(lambda _: self._places.release())
                    for ended in [task for task in running if task.done()]:
                        running.remove(ended)
                        ended.result()
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _answer(self, line: Line) -> None:
        while (result := await self._attempt(line)) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.to_thread(self._store.add_results, self._batch.id, [result])

    async def _attempt(self, line: Line) -> Result | None:
        """None if the server cannot take it now, which is no fault of the line."""
        digest = self._digest(line)
        try:
            entry = await in_thread(parse_entry, line, self._models.options)
            endpoint = entry_endpoint(entry)
            body = await in_thread(entry_body, entry, endpoint, digest)
            with closing(await self._models.acquire(body.model or self._batch.model)) as lease:
                reply = await endpoint.handler(call_without_client(lease.service), body)
        except Exception as cause:
            if (refusal := HttpError.of(cause)).status == 503:
                return None
            row = self._row(line, _custom_id(line), *refusal_fields(refusal, line, digest))
            return Result(line.index, row, failed=True)
        response = {"status_code": 200, "request_id": digest, "body": msgspec.Raw(reply.body)}
        row = self._row(line, entry["custom_id"], response, None)
        return Result(line.index, row, False, msgspec.json.decode(reply.body, type=_Reply).usage)

    async def _fail_unanswered(self, cause: BatchError) -> int:
        def fail(lines: list[Line]) -> None:
            results = []
            for line in lines:
                error = {"code": cause.code, "message": cause.message, "line": line.number}
                row = self._row(line, _custom_id(line), None, error)
                results.append(Result(line.index, row, failed=True))
            self._store.add_results(self._batch.id, results)

        count = 0
        async for lines in self._unanswered():
            await asyncio.to_thread(fail, lines)
            count += len(lines)
        return count

    def _finish(self, status: Status, errors: list[BatchError]) -> None:
        began = int(time.time())
        output, error = self._write_file("output", began), self._write_file("error", began)
        files = [file for file in (output, error) if file]
        kept_seconds = self._models.options.batch_retention_seconds
        with self._store.ending(self._job, files, kept_seconds) as batch:
            batch.output_file_id = output.id if output else None
            batch.error_file_id = error.id if error else None
            batch.errors = BatchErrors(errors) if errors else None
            batch.finalizing_at = began if files else None
            # Whoever was told "cancelling" waits for "cancelled".
            batch.enter("cancelled" if batch.status == "cancelling" else status)
        _log_end(batch)

    def _write_file(self, kind: str, now: int) -> File | None:
        # The same id each time, so that a second attempt replaces what a killed one left.
        file_id = "file-" + _hash(f"{self._batch.id} {kind}")
        if not (size := self._store.write_results(self._batch.id, kind == "error", file_id)):
            self._store.path(file_id).unlink()
            return None
        return File(
            id=file_id,
            bytes=size,
            created_at=now,
            expires_at=now + self._job.output_seconds,
            filename=f"{self._batch.id}_{kind}.jsonl",
            purpose="batch_output",
            status="processed",
        )

    def _digest(self, line: Line) -> str:
        return _hash(f"{self._batch.id} {line.index}")

    def _row(self, line: Line, custom_id: Any, response: Any, error: Any) -> bytes:
        row = {"custom_id": custom_id, "response": response, "error": error}
        return msgspec.json.encode({"id": f"batch_req_{self._digest(line)}", **row}) + b"\n"


class _Entry(msgspec.Struct):
    custom_id: Any = None


def _custom_id(line: Line) -> Any:
    try:
        return msgspec.json.decode(line.data, type=_Entry).custom_id
    except ValueError:  # --max-body-bytes has been lowered since the input was checked
        return line.damaged_custom_id()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _log_end(batch: Batch) -> None:
    counts = batch.request_counts
    cause = f" {batch.errors.data[0].message}" if batch.errors else ""
    summary = f"{counts.completed} answers and {counts.failed} errors"
    logger.info("%s is %s, with %s.%s", batch.id, batch.status, summary, cause)


async def _read_in_thread(lines: Iterator[Line]) -> AsyncIterator[list[Line]]:
    """A few at a time, so that a server that is stopping waits for no long read."""

    def read_some() -> list[Line]:
        some, size = [], 0
        for line in lines:
            some.append(line)
            size += len(line.data)
            if len(some) == _READ_LINES or size >= _READ_BYTES:
                break
        return some

    while some := await asyncio.to_thread(read_some):
        yield some
