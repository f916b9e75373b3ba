"""Finds the answer that an earlier run gave to a line, even if the line has moved since."""

from __future__ import annotations

import sqlite3
from typing import NamedTuple

import msgspec

from selfright.batch.rows import line_digest
from selfright.server.batches.input_file import Line

# A moved line is found by its custom_id. So many answers that share one are tried.
_MOST_CANDIDATES = 16


class Place(NamedTuple):
    in_retries: bool  # or else in the output file
    offset: int
    position: int  # the index of the line that it answered


class _Labelled(msgspec.Struct):
    custom_id: object = None


class EarlierAnswers:
    """An index in a temporary file, so that memory does not grow with the job."""

    def __init__(self) -> None:
        self.unclaimed = 0
        self._index = sqlite3.connect("")
        self._index.executescript(
            """
            CREATE TABLE answers (in_retries, offset, position, digest, custom_id);
            CREATE INDEX by_position ON answers (position);
            CREATE INDEX by_custom_id ON answers (custom_id);
            """
        )

    def close(self) -> None:
        self._index.close()

    def add(self, place: Place, digest: str, row: bytes) -> None:
        values = (*place, digest, _custom_id(row))
        self._index.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?)", values)
        self.unclaimed += 1

    def claim(self, key: bytes, line: Line) -> Place | None:
        """Each answer is given out once, so that equal lines keep their own samples."""
        if line.problem:
            return None
        return self._claim(key, line, "position", line.index) or self._claim(
            key, line, "custom_id", _custom_id(line.data)
        )

    def _claim(self, key: bytes, line: Line, column: str, value: object) -> Place | None:
        candidates = self._index.execute(
            f"SELECT rowid, in_retries, offset, position, digest FROM answers WHERE {column} = ? "
            f"LIMIT {_MOST_CANDIDATES}",
            (value,),
        )
        for rowid, in_retries, offset, position, digest in candidates.fetchall():
            if line_digest(key, position, line.data) == digest:
                self._index.execute("DELETE FROM answers WHERE rowid = ?", (rowid,))
                self.unclaimed -= 1
                return Place(bool(in_retries), offset, position)
        return None


def _custom_id(entry: bytes) -> bytes | None:
    try:
        return msgspec.json.encode(msgspec.json.decode(entry, type=_Labelled).custom_id)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
