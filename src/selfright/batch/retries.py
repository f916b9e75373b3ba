"""Holds the rows that belong in the middle of an output file, until all of them can be put there.

Version 1 is the line `selfright-retries 1 DIGEST`, and then `POSITION ROW` for each row. The digest
is of the output file's rows, so what was left beside another output is never used.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from selfright.batch.rows import is_whole


class RetriesFile:
    def __init__(self, output_path: str) -> None:
        self.path = f"{output_path}.retries"
        self._header = b""
        self._end = 0  # of its last whole row
        self._file: IO[bytes] | None = None

    def earlier_rows(self, output_digest: str) -> Iterator[tuple[int, int, bytes]]:
        """Each row's offset, position and text. They must be read before any is added."""
        self._header = b"selfright-retries 1 %b\n" % output_digest.encode()
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            if file.readline(len(self._header)) != self._header:
                return
            for entry in file:
                position, _, row = entry.partition(b" ")
                if not is_whole(entry) or not position.isdigit():
                    return
                self._end = file.tell()
                yield self._end - len(row), int(position), row

    def append(self, position: int, row: bytes) -> int:
        """Returns the row's offset."""
        if self._file is None:
            self._file = open(self.path, "ab")  # noqa: SIM115
            self._file.truncate(self._end)
            self._end = self._end or self._file.write(self._header)
        self._end += self._file.write(b"%d %b" % (position, row))
        self._file.flush()
        return self._end - len(row)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # the write that failed has been reported
                self._file.close()

    def remove(self) -> None:
        self.close()
        with suppress(FileNotFoundError):
            os.unlink(self.path)
