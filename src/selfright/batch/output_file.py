"""The output file, which is also the job's only record of its progress.

Rows are appended in the input's order, and each begins with an id made from the job's key and its
input line. So a later run can tell how far the job came. Nothing in the file changes until there
is a row to put in its place.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import itertools
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import msgspec

from selfright.batch.record import JobRecord
from selfright.batch.tally import Tally, is_answer
from selfright.protocol.errors import ConfigError, SelfrightError
from selfright.server.batches.input_file import Line

_OPENING = b'{"id":"batch_req_%b'
_RECORD_AT = len(_OPENING % bytes(32))


class OutputFile:
    def __init__(self, path: str, key: bytes, overwrite: bool) -> None:
        """`key` gives way to that of a record in the file."""
        self.path, self.key = path, key
        self.tally = Tally()
        self.record: JobRecord | None = None
        self.first_answer: bytes | None = None  # of an earlier run
        self._unwritten_record = b""
        self._overwrite = overwrite
        self._cut_at: int | None = None  # before the next write
        self._withheld: IO[bytes] | None = None
        self._is_new = not os.path.lexists(path)
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise ConfigError(
                f"The output file {path} cannot be written: {error.strerror}."
            ) from None
        self._is_regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        if self._is_regular:
            self._lock()
            if overwrite and os.fstat(self._fd).st_size:
                self._cut_at = 0

    def __enter__(self) -> OutputFile:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._withheld:
                self._withheld.close()
            if self._is_regular:
                os.fsync(self._fd)
            if failure and self._is_new and not os.fstat(self._fd).st_size:
                with suppress(OSError):  # an empty file would pass for a finished job's
                    os.unlink(self.path)
        finally:
            os.close(self._fd)

    @property
    def awaits_replacement(self) -> bool:
        """--overwrite has yet to meet a line that could be answered."""
        return self._overwrite and self._cut_at is not None

    def digest(self, line: Line) -> str:
        return hashlib.sha256(b"%b %d %b" % (self.key, line.index, line.data)).hexdigest()[:32]

    def row(self, line: Line, custom_id: Any, response: Any, error: Any) -> bytes:
        fields = {"custom_id": custom_id, "response": response, "error": error}
        return b'%b",%b\n' % (self._opening(line), msgspec.json.encode(fields)[1:])

    def skip_finished(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no whole row yet."""
        if self._overwrite or not self._is_regular:
            return lines
        with open(self.path, "rb") as file:
            for row in file:
                line, record = next(lines, None), self._record_in(row)
                if record and not self.tally.rows:
                    self.key = record.key
                opening = self._opening(line) if line else b""
                # After a power cut, the unwritten end of a file may read as zeros.
                if line is None or not opening.startswith(row.rstrip(b"\0")[: len(opening)]):
                    raise self.refusal(self._mismatch(line, record))
                if not row.endswith(b"\n") or b"\0" in row:
                    self._cut_at = file.tell() - len(row)
                    return itertools.chain([line], lines)
                self.record = self.record or record
                if self.first_answer is None and is_answer(row):
                    self.first_answer = row
                self.tally.add(row)
        return lines

    def keep_record(self, record: JobRecord) -> None:
        """It goes with the next row."""
        self.record, self._unwritten_record = record, record.encode()

    def append(self, row: bytes) -> None:
        row = row[:_RECORD_AT] + self._unwritten_record + row[_RECORD_AT:]
        self._unwritten_record = b""
        try:
            if self.awaits_replacement and not is_answer(row):
                self._withheld = self._withheld or tempfile.TemporaryFile()  # noqa: SIM115
                self._withheld.write(row)
            else:
                self._cut()
                self._write(row)
        except OSError as error:
            raise SelfrightError(
                f"{self.path} cannot be written after {self.tally.rows} rows: {error.strerror}. "
                "Once that is put right, run it again, without --overwrite, to carry on."
            ) from None
        self.tally.add(row)

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self.path} cannot be resumed: {reason}. Name another --output-file, or pass "
            "--overwrite to start afresh."
        )

    def _cut(self) -> None:
        if self._cut_at is None:
            return
        os.ftruncate(self._fd, self._cut_at)
        self._cut_at = None
        if self._withheld:
            self._withheld.seek(0)
            for row in self._withheld:
                self._write(row)

    def _write(self, row: bytes) -> None:
        unwritten = memoryview(row)
        while unwritten:
            unwritten = unwritten[os.write(self._fd, unwritten) :]

    def _opening(self, line: Line) -> bytes:
        return _OPENING % self.digest(line).encode()

    def _record_in(self, row: bytes) -> JobRecord | None:
        end = row.find(b'"', _RECORD_AT)
        if end <= _RECORD_AT or not row.startswith(_OPENING % b"") or b"\0" in row[:end]:
            return None
        record = JobRecord.decode(row[_RECORD_AT:end])
        if record is None and row.startswith(b".v", _RECORD_AT):
            raise self.refusal("a later version of Selfright wrote it, or its ids were edited")
        return record

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # others mean a system without locks
                os.close(self._fd)
                raise ConfigError(
                    f"Another job is writing {self.path}. Stop it, or name another --output-file."
                ) from None

    def _mismatch(self, line: Line | None, record: JobRecord | None) -> str:
        rows = self.tally.rows
        if line is None:
            return f"it has more rows than the input's {rows}"
        condition = "" if rows or record else " with this model and these options"
        return f"its row {rows + 1} does not answer line {line.number} of this input{condition}"
