"""A table's rows as a batch job's lines, and that job's output as the table's new columns.

The progress file is a batch job's output file, with `map-1` in its record. A line holds only the
cells that the task reads, so a row runs again only if one of those changes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash

from selfright.batch.output_file import OutputFile
from selfright.batch.runner import Answer
from selfright.batch.tables.files import InputTable
from selfright.batch.tables.table import Results, as_text, find_column, no_such_column
from selfright.batch.tables.tasks import Reply, Task
from selfright.protocol.errors import (
    ConfigError,
    EngineDeadError,
    RequestError,
    SelfrightError,
    UnavailableError,
)
from selfright.server.batches.input_file import Line

if TYPE_CHECKING:
    from selfright.server.service import Service

VERSION = 1


class _Entry(msgspec.Struct):
    custom_id: str  # a hash of the cells, by which a row is found after it has moved
    cells: dict[str, str]


class _Error(msgspec.Struct):
    message: str


class _Row(msgspec.Struct):
    response: Reply | None
    error: _Error | None


class TableJob:
    def __init__(self, source: InputTable, task: Task, prefix: str, error_column: str) -> None:
        self.cut_replies = 0  # among the results so far
        self._table, self._task = source.table, task
        names = list(self._table.columns)
        self._read: dict[str, str] = {}  # from the command's name for a column to the table's
        for wanted in task.needed:
            if (found := find_column(wanted, names)) is None:
                raise no_such_column(source.name, wanted, names)
            self._read[wanted] = found
        self._added = {prefix + name: kind for name, kind in task.columns.items()}
        if prefix + error_column in self._added:
            raise ConfigError(f"A result is named {error_column!r}. Pass another --error-column.")
        self._added[prefix + error_column] = str
        for name in self._added.keys() & names:
            raise ConfigError(
                f"{source.name} already has a column {name!r}. Name the new ones apart, as with "
                "--column-prefix new_."
            )

    def lines(self) -> Iterator[Line]:
        for index, row in enumerate(self._table.rows(list(set(self._read.values())))):
            cells = {wanted: as_text(row.cells.get(name)) for wanted, name in self._read.items()}
            encoded = msgspec.json.encode(cells)
            entry = {"custom_id": xxhash.xxh3_64_hexdigest(encoded), "cells": msgspec.Raw(encoded)}
            yield Line(row.number, index, msgspec.json.encode(entry))

    def still_holds(self, row: bytes) -> bool:
        try:
            reply = msgspec.json.decode(row, type=_Row).response
        except msgspec.DecodeError:
            return False
        return reply is not None and self._task.still_holds(reply)

    async def answerer(self, output: OutputFile, service: Service) -> Answer:
        from selfright.server.http.failures import HttpError

        try:
            await self._task.check(service)
        except SelfrightError as error:
            raise ConfigError(f"No row can be answered: {error}") from None

        async def answer(line: Line) -> bytes:
            entry = msgspec.json.decode(line.data, type=_Entry)
            try:
                if not any(cell.strip() for cell in entry.cells.values()):
                    raise RequestError(f"There is nothing in {' or '.join(self._read.values())}.")
                reply = await self._task.ask(
                    service, entry.cells, int(output.digest(line)[:15], 16)
                )
                self._task.values(reply)
            except (EngineDeadError, UnavailableError):
                raise
            except Exception as cause:
                message = f"{self._table.unit} {line.number}: {HttpError.of(cause).message}"
                return output.row(line, entry.custom_id, None, _Error(message))
            return output.row(line, entry.custom_id, reply, None)

        return answer

    def results(self, progress_file: str) -> Results:
        return Results(self._added, self._values(progress_file))

    def _values(self, progress_file: str) -> Iterator[Sequence[Any]]:
        nothing = [None] * len(self._task.columns)
        with open(progress_file, "rb") as file:
            for text in file:
                row = msgspec.json.decode(text, type=_Row)
                if row.error:
                    yield [*nothing, row.error.message.partition(": ")[2]]
                elif row.response:
                    self.cut_replies += row.response.is_cut
                    yield [*self._task.values(row.response), None]
