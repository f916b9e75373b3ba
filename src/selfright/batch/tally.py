"""Counts a job's rows and errors, and finds the commonest cause."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress

import msgspec

from selfright.batch.rows import is_answer

_MOST_CAUSES = 1000
_PARTICULARS = re.compile(r"\d+|'[^']*'")  # what differs between lines that fail for one reason


class _Error(msgspec.Struct):
    message: str


class _Failed(msgspec.Struct):
    error: _Error


class Tally:
    def __init__(self) -> None:
        self.rows = self.errors = 0
        self.dropped = 0  # earlier answers, whose lines have changed or gone
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, row: bytes) -> None:
        self.rows += 1
        if is_answer(row):
            return
        self.errors += 1
        with suppress(msgspec.DecodeError):
            message = msgspec.json.decode(row, type=_Failed).error.message[:1000]
            cause = _PARTICULARS.sub("", message)
            if cause in self._causes or len(self._causes) < _MOST_CAUSES:
                self._causes[cause] += 1
                self._examples.setdefault(cause, message)

    @property
    def commonest_cause(self) -> str:
        """A sentence with a space before it, or nothing if no row has failed."""
        for cause, count in self._causes.most_common(1):
            return f" The commonest cause, in {count} of them: {self._examples[cause]}"
        return ""
