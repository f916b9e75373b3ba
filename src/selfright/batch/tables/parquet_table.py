"""Parquet, through pyarrow. From Parquet to Parquet, a column never leaves Arrow's own types."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import GenericAlias
from typing import Any, BinaryIO, get_args

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from selfright.batch.tables.table import (
    Float32,
    Int64,
    Kind,
    Results,
    Row,
    Table,
    as_text,
    check_distinct,
)
from selfright.protocol.errors import ConfigError

_BATCH_ROWS = 128
_BUFFER_BYTES = 2**16  # for each column: with none, a row group is read whole
_ROW_GROUP_BYTES = 8 * 2**20
_TYPES = {bool: pa.bool_(), Int64: pa.int64(), float: pa.float64(), Float32: pa.float32()}


class ParquetTable:
    unit = "Row"

    def __init__(self, path: str, name: str) -> None:
        self._path, self._name = path, name
        with self._open() as file:
            self.schema = file.schema_arrow
        check_distinct(name, self.schema.names)
        self.columns: Mapping[str, Kind] = dict.fromkeys(self.schema.names, Any)

    def rows(self, needed: Sequence[str] | None = None) -> Iterator[Row]:
        numbers = itertools.count(1)
        for batch in self.batches(needed):
            with self._naming_errors():
                columns = [_with_times_as_text(column).to_pylist() for column in batch.columns]
            names = batch.schema.names
            for cells in zip(*columns, strict=True):
                yield Row(next(numbers), dict(zip(names, cells, strict=True)))

    def batches(self, needed: Sequence[str] | None = None) -> Iterator[Any]:
        with self._open() as file:
            yield from file.iter_batches(_BATCH_ROWS, columns=needed, use_threads=False)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with (
            self._naming_errors(),
            open(self._path, "rb") as source,  # pyarrow would take a name for a URL
            pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            yield file

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".\n")
            raise ConfigError(f"{self._name} cannot be read as Parquet: {cause}.") from None


def _with_times_as_text(column: Any) -> Any:
    """Python's own have no nanoseconds."""
    is_a_time = pa.types.is_timestamp(column.type) or pa.types.is_time(column.type)
    return column.cast(pa.string()) if is_a_time else column


def write_parquet(table: Table, results: Results, file: BinaryIO) -> None:
    if isinstance(table, ParquetTable):
        own_schema, batches = table.schema, table.batches()
    else:
        own_schema, batches = _schema(table.columns), _batches(table)
    schema = pa.schema([*own_schema, *_schema(results.columns)], own_schema.metadata)
    with pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in batches:
            added = _arrays(results.columns, list(itertools.islice(results.rows, batch.num_rows)))
            group.append(pa.RecordBatch.from_arrays([*batch.columns, *added], schema=schema))
            size += group[-1].nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _batches(table: Table) -> Iterator[Any]:
    rows = ([row.cells.get(name) for name in table.columns] for row in table.rows())
    while chunk := list(itertools.islice(rows, _BATCH_ROWS)):
        yield pa.RecordBatch.from_arrays(_arrays(table.columns, chunk), list(table.columns))


def _arrays(columns: Mapping[str, Kind], rows: Sequence[Sequence[Any]]) -> list[Any]:
    return [
        pa.array([_value(row[index], kind) for row in rows], _type(kind))
        for index, kind in enumerate(columns.values())
    ]


def _value(cell: Any, kind: Kind) -> Any:
    value = msgspec.json.decode(cell) if isinstance(cell, msgspec.Raw) else cell
    return as_text(cell) if kind is Any and value is not None else value


def _schema(columns: Mapping[str, Kind]) -> Any:
    return pa.schema([(name, _type(kind)) for name, kind in columns.items()])


def _type(kind: Kind) -> Any:
    if isinstance(kind, GenericAlias):  # a list
        return pa.list_(_type(get_args(kind)[0]))
    return _TYPES.get(kind, pa.string())
