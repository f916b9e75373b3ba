"""The output file, which is also the job's only record of its progress.

Rows are appended in the input's order, and each begins with an id made from the job's options and
its input line. So a later run can tell how far the job came, and whether it is the same job.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from typing import Any

import msgspec

from selfright.batch.input_file import Line
from selfright.errors import ConfigError, SelfrightError

_SUCCESS = b'"error":null}\n'


class OutputFile:
    def __init__(self, path: str, job: bytes, overwrite: bool) -> None:
        """`job` stands for all the options that can change a reply."""
        self.path = path
        self.rows = self.errors = 0
        self._job = hashlib.sha256(job).digest()
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise ConfigError(
                f"The output file {path} cannot be written: {error.strerror}."
            ) from None
        self._is_regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        if self._is_regular:
            self._lock()
            if overwrite:
                os.ftruncate(self._fd, 0)

    def close(self) -> None:
        try:
            if self._is_regular:
                os.fsync(self._fd)
        finally:
            os.close(self._fd)

    def digest(self, line: Line) -> str:
        return hashlib.sha256(b"%b %d %b" % (self._job, line.index, line.data)).hexdigest()[:32]

    def row(self, line: Line, custom_id: Any, response: Any, error: Any) -> bytes:
        fields = {"custom_id": custom_id, "response": response, "error": error}
        return self._opening(line) + msgspec.json.encode(fields)[1:] + b"\n"

    def skip_finished(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no row yet. A row that a kill cut short is removed."""
        if not self._is_regular:
            return lines
        with open(self.path, "rb") as file:
            for row in file:
                line = next(lines, None)
                opening = self._opening(line) if line else b""
                # After a power cut, the unwritten end of a file may read as zeros.
                if line is None or not opening.startswith(row.rstrip(b"\0")[: len(opening)]):
                    raise self._foreign(line)
                if not row.endswith(b"\n") or b"\0" in row:
                    os.ftruncate(self._fd, file.tell() - len(row))
                    return itertools.chain([line], lines)
                self._count(row)
        return lines

    def append(self, row: bytes) -> None:
        try:
            unwritten = memoryview(row)
            while unwritten:
                unwritten = unwritten[os.write(self._fd, unwritten) :]
        except OSError as error:
            raise SelfrightError(
                f"{self.path} cannot be written after {self.rows} rows: {error.strerror}. "
                "Once that is put right, the same command carries on from there."
            ) from None
        self._count(row)

    def _opening(self, line: Line) -> bytes:
        return b'{"id":"batch_req_%b",' % self.digest(line).encode()

    def _count(self, row: bytes) -> None:
        self.rows += 1
        self.errors += not row.endswith(_SUCCESS)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # others mean a system without locks
                os.close(self._fd)
                raise ConfigError(
                    f"Another job is writing {self.path}. Stop it, or name another --output-file."
                ) from None

    def _foreign(self, line: Line | None) -> ConfigError:
        reason = (
            f"its row {self.rows + 1} does not answer line {line.number} of this input with this "
            "model and these options"
            if line
            else f"it has more rows than the input's {self.rows}"
        )
        return ConfigError(
            f"{self.path} cannot be resumed: {reason}. Name another --output-file, or pass "
            "--overwrite to start afresh."
        )
