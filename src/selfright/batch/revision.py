"""What a rerun makes of the lines that earlier runs reached: which rows stay, and which run."""

from __future__ import annotations

import pickle
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

from selfright.batch.earlier_answers import Place
from selfright.batch.retries import RetriesFile
from selfright.server.batches.input_file import Line

_ENTRY = struct.Struct("<32s?q")  # a line's digest, then its row's file and offset
_NO_ROW = -1


class Revision:
    """It is all in temporary files, since the input may be a pipe and of any length."""

    def __init__(self, retries: RetriesFile) -> None:
        self.length = 0  # the lines up to the last one whose answer is kept
        self.kept = self.pending = 0
        self.in_place = True  # the kept rows are the output's first ones, and stay where they are
        self._retries = retries
        self._retried = self._next_gap = 0
        self._entries = tempfile.TemporaryFile()  # noqa: SIM115
        self._pending = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._entries.close()
        self._pending.close()

    def add(self, line: Line, digest: str, answer: Place | None) -> None:
        in_retries, offset, position = answer or (True, _NO_ROW, None)
        self._entries.write(_ENTRY.pack(digest.encode(), in_retries, offset))
        if answer is None:
            pickle.dump(line, self._pending)
            self.pending += 1
        else:
            self.in_place &= not in_retries and position == line.index == self.kept
            self.length, self.kept = line.index + 1, self.kept + 1

    def pending_lines(self) -> Iterator[Line]:
        self._pending.seek(0)
        for _ in range(self.pending):
            yield pickle.load(self._pending)

    @property
    def is_complete(self) -> bool:
        return self.kept + self._retried == self.length

    def fill(self, row: bytes) -> None:
        """Takes the row of the next pending line."""
        while (entry := self._entry(self._next_gap))[2] != _NO_ROW:
            self._next_gap += 1
        offset = self._retries.append(self._next_gap, row)
        self._entries.seek(self._next_gap * _ENTRY.size)
        self._entries.write(_ENTRY.pack(entry[0], True, offset))
        self._retried += 1

    def rows(self, output: IO[bytes]) -> Iterator[tuple[str, bytes]]:
        """In the input's order, each with the digest that its id must now have."""
        with ExitStack() as files:
            retries = None
            for digest, in_retries, offset in map(self._entry, range(self.length)):
                file = output
                if in_retries:
                    file = retries = retries or files.enter_context(open(self._retries.path, "rb"))
                file.seek(offset)
                yield digest.decode(), file.readline()

    def _entry(self, index: int) -> tuple[bytes, bool, int]:
        self._entries.seek(index * _ENTRY.size)
        return _ENTRY.unpack(self._entries.read(_ENTRY.size))
