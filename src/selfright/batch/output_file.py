"""The output file, which is also the job's record of its progress.

Rows are appended in the input's order, and each begins with an id made from the job's key and its
input line. So a later run can tell which lines have their answers. Nothing in the file changes
until there is a row to put in its place. Rows that belong before a kept one wait in a second file,
and the output is replaced in one step once they are all there.
"""

from __future__ import annotations

import errno
import fcntl
import itertools
import os
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any

import xxhash

from selfright.batch import rows
from selfright.batch.earlier_answers import EarlierAnswers, Place
from selfright.batch.record import JobRecord
from selfright.batch.replacing import replacing
from selfright.batch.retries import RetriesFile
from selfright.batch.revision import Revision
from selfright.batch.tally import Tally
from selfright.protocol.errors import ConfigError, SelfrightError
from selfright.server.batches.input_file import Line


class OutputFile:
    def __init__(self, path: str, key: bytes, overwrite: bool) -> None:
        """`key` gives way to that of a record in the file. The path `-` is standard output."""
        self.name, self.key = "Standard output" if path == "-" else path, key
        self.tally = Tally()
        self.record: JobRecord | None = None
        self.first_answer: bytes | None = None  # of an earlier run
        self._path = os.path.realpath(path)
        self._unwritten_record = b""
        self._overwrite = overwrite
        self._cut_at: int | None = None  # before the next write
        self._withheld: IO[bytes] | None = None
        self._revision: Revision | None = None
        self._is_new = path != "-" and not os.path.lexists(path)
        self._retries = RetriesFile(self._path)
        with ExitStack() as self._open:
            self._open.callback(self._retries.close)
            self._fd = self._open_for_appending(path)
            self.can_resume = path != "-" and stat.S_ISREG(os.fstat(self._fd).st_mode)
            if self.can_resume:
                self._lock()
                if overwrite and os.fstat(self._fd).st_size:
                    self._cut_at = 0
            self._open = self._open.pop_all()

    def __enter__(self) -> OutputFile:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._open:
            if self.can_resume:
                os.fsync(self._fd)
            if failure and self._is_new and not os.fstat(self._fd).st_size:
                with suppress(OSError):  # an empty file would pass for a finished job's
                    os.unlink(self._path)

    @property
    def awaits_replacement(self) -> bool:
        """--overwrite has yet to meet a line that could be answered."""
        return self._overwrite and self._cut_at is not None

    def digest(self, line: Line) -> str:
        return rows.line_digest(self.key, line.index, line.data)

    def row(self, line: Line, custom_id: Any, response: Any, error: Any) -> bytes:
        return rows.encode_row(self.digest(line), custom_id, response, error)

    def skip_finished(
        self,
        lines: Iterator[Line],
        still_holds: Callable[[bytes], bool] = lambda row: True,
        may_end_sooner: bool = False,
    ) -> Iterator[Line]:
        """The lines that have no answer yet: new ones, changed ones, and those that failed.

        An answer that `still_holds` rejects counts as one that failed.
        """
        if self._overwrite or not self.can_resume:
            return lines
        with self._naming_failures(), closing(EarlierAnswers()) as earlier:
            answers, last = self._index(earlier, still_holds)
            if self.first_answer is None:  # errors alone bind it to no job
                self.record, self._cut_at = None, 0
                return lines
            if self.record:
                self.key = self.record.key
            revision = self._open.enter_context(closing(Revision(self._retries)))
            lost, end = answers, 0
            # A pipe is read no further than it must be.
            while earlier.unclaimed and (line := next(lines, None)):
                place = earlier.claim(self.key, line)
                revision.add(line, self.digest(line), place)
                if place and not place.in_retries:
                    lost, end = lost - 1, max(end, place.offset)
            ends_sooner = end < last and revision.kept + revision.pending == revision.length
            is_another_input = not revision.kept or 2 * (lost - revision.pending) > answers
            if lost and (is_another_input or (ends_sooner and not may_end_sooner)):
                condition = "" if self.record else " with this model and these options"
                raise self.refusal(
                    f"{lost} of its {answers} answers match nothing in this input{condition}"
                )
            self.tally.rows, self.tally.dropped = revision.kept, lost
            if revision.in_place:
                self._keep_up_to(end if revision.kept else None)
            else:
                self._revision = revision
            return itertools.chain(revision.pending_lines(), lines)

    def keep_record(self, record: JobRecord) -> None:
        """It goes with the next row."""
        self.record, self._unwritten_record = record, record.encode()

    def append(self, row: bytes) -> None:
        """Takes the rows of the lines that `skip_finished` gave, in their order."""
        with self._naming_failures():
            if self._revision and not self._revision.is_complete:
                self._revision.fill(row)
            else:
                self._revise()
                self._add_at_end(rows.with_record(row, self._unwritten_record))
                self._unwritten_record = b""
        self.tally.add(row)

    def finish(self) -> None:
        """For when every line has its row."""
        with self._naming_failures():
            self._revise()
            if not self.awaits_replacement:
                self._cut()

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self.name} cannot be resumed: {reason}. Name another --output-file, or pass "
            "--overwrite to start afresh."
        )

    def _index(
        self, earlier: EarlierAnswers, still_holds: Callable[[bytes], bool]
    ) -> tuple[int, int]:
        """Returns how many answers the file itself gave, and the offset of its last."""
        contents, offset, last = xxhash.xxh3_128(), 0, 0
        with open(self._path, "rb") as file:
            for position, row in enumerate(file):
                if not rows.is_whole(row) and rows.could_begin_a_row(row):
                    break
                digest = self._read_id(row, position)
                if rows.is_answer(row):
                    self.first_answer = self.first_answer or row
                    if still_holds(row):
                        earlier.add(Place(False, offset, position), digest, row)
                        last = offset
                contents.update(row)
                offset += len(row)
        answers = earlier.unclaimed
        for offset, position, row in self._retries.earlier_rows(contents.hexdigest()):
            if (found := rows.split_id(row)) and rows.is_answer(row) and still_holds(row):
                earlier.add(Place(True, offset, position), found[0], row)
        return answers, last

    def _read_id(self, row: bytes, position: int) -> str:
        if (found := rows.split_id(row)) is None:
            raise self.refusal(f"its line {position + 1} is not a row that Selfright wrote")
        digest, text = found
        if text:
            if (record := JobRecord.decode(text)) is None:
                raise self.refusal("a later version of Selfright wrote it, or its ids were edited")
            self.record = self.record or record
        return digest

    def _keep_up_to(self, last_row: int | None) -> None:
        """What follows the row at that offset goes, and with it perhaps the record."""
        with open(self._path, "rb") as file:
            if last_row is not None:
                file.seek(last_row)
                file.readline()
            self._cut_at = file.tell()
            if self.record and any((rows.split_id(row) or ("", b""))[1] for row in file):
                self.keep_record(self.record)

    def _add_at_end(self, row: bytes) -> None:
        if self.awaits_replacement and not rows.is_answer(row):
            if self._withheld is None:
                self._withheld = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._withheld.write(row)
        else:
            self._cut()
            self._write(row)

    def _revise(self) -> None:
        """Replaces the file with the rows that are kept and those that were run again."""
        revision, self._revision = self._revision, None
        if revision is None:
            return
        record = self.record.encode() if self.record and not self._unwritten_record else b""
        with open(self._path, "rb") as old, replacing(self._path) as new:
            for digest, row in revision.rows(old):
                new.write(rows.with_id(row, digest, record))
                record = b""
            self._fd = self._open_for_appending(new.name)
            self._lock()
        self._retries.remove()

    def _cut(self) -> None:
        if self._cut_at is None:
            return
        self._retries.remove()
        if self._cut_at < os.fstat(self._fd).st_size:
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

    def _open_for_appending(self, path: str) -> int:
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            descriptor = os.dup(1) if path == "-" else os.open(path, flags, 0o666)
        except OSError as error:
            raise ConfigError(
                f"The output file {path} cannot be written: {error.strerror}."
            ) from None
        self._open.callback(os.close, descriptor)
        return descriptor

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # others mean a system without locks
                raise ConfigError(
                    f"Another job is writing {self.name}. Stop it, or name another --output-file."
                ) from None

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the reader left, as `head` does
            raise
        except sqlite3.Error as error:
            raise SelfrightError(
                f"{self.name} cannot be indexed in the temporary folder (TMPDIR): {error}."
            ) from None
        except OSError as error:
            raise SelfrightError(
                f"{error.filename or self.name} cannot be written after {self.tally.rows} rows: "
                f"{error.strerror}. Once that is put right, run it again, without --overwrite, to "
                "carry on."
            ) from None
