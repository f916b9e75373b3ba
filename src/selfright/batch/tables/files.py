"""Opens and writes a table in the format that its file's name gives."""

from __future__ import annotations

import gzip
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import BinaryIO, cast

from selfright.batch.replacing import replacing
from selfright.batch.tables.csv_table import CsvOptions, CsvTable, write_csv
from selfright.batch.tables.jsonl_table import JsonLinesTable, write_json_lines
from selfright.batch.tables.table import Results, Table
from selfright.protocol.errors import ConfigError, SelfrightError
from selfright.server.batches.input_file import is_pipe, naming_read_errors

FORMATS = ("csv", "tsv", "jsonl", "parquet")
_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".pq": "parquet"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def format_of(path: str, stated: str | None, flag: str, for_a_pipe: str) -> str:
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if suffix in _WORKBOOKS:
        raise ConfigError(f"{path} names a workbook. Use CSV UTF-8, which spreadsheets also save.")
    found = stated or _BY_SUFFIX.get(suffix) or (for_a_pipe if is_pipe(path) else None)
    if os.path.isdir(path):
        raise ConfigError(f"{path} is a folder. A table is one file.")
    if found is None:
        raise ConfigError(
            f"The name {path} does not give its format. End it in .csv, .tsv, .jsonl or .parquet, "
            f"with .gz after that if it is gzipped, or pass {flag}."
        )
    if found == "parquet" and find_spec("pyarrow") is None:
        raise ConfigError("Parquet needs pyarrow: install Selfright's `tables` extra, or pyarrow.")
    return found


class InputTable:
    def __init__(
        self,
        path: str,
        format: str,
        needed: Sequence[str],
        options: CsvOptions,
        max_bytes: int,
        scratch: str,
    ) -> None:
        """A table is read several times, so a pipe is first copied to the folder `scratch`."""
        self.name = "standard input" if path == "-" else path
        if is_pipe(path) or (format == "parquet" and _is_gzip(path)):
            path = self._copied(path, os.path.join(scratch, "input"))
        self._path = path
        self._version = self._current_version()
        self.table: Table
        if format == "parquet":
            from selfright.batch.tables.parquet_table import ParquetTable

            self.table = ParquetTable(path, self.name)
        elif format == "jsonl":
            self.table = JsonLinesTable(path, self.name, options.encoding, max_bytes)
        else:
            self.table = CsvTable(path, self.name, needed, options, max_bytes)

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise SelfrightError(
                f"{self.name} changed while the job ran. Run it again: only the rows that changed "
                "will need the model."
            )

    def _current_version(self) -> tuple[int, int, int]:
        with naming_read_errors(self.name):
            status = os.stat(self._path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _copied(self, path: str, copy: str) -> str:
        with naming_read_errors(self.name), open(copy, "wb") as target:
            opener = gzip.open if _is_gzip(path) else open
            with open(os.dup(0), "rb") if path == "-" else opener(path, "rb") as source:
                shutil.copyfileobj(source, target)
        return copy


def write_table(source: InputTable, results: Results, path: str, format: str) -> None:
    """A file is replaced in one step."""
    source.check_unchanged()
    try:
        with ExitStack() as files:
            file: BinaryIO
            if is_pipe(path):
                file = files.enter_context(open(os.dup(1) if path == "-" else path, "wb"))
            else:
                file = files.enter_context(replacing(path))
            if _is_gzip(path):  # with no name or time in it, the same table gives the same bytes
                packed = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
                file = cast(BinaryIO, files.enter_context(packed))
            _write(source.table, results, file, format)
            source.check_unchanged()
    except BrokenPipeError:  # the reader left, as `head` does
        raise
    except OSError as error:
        raise SelfrightError(f"{path} cannot be written: {error.strerror or error}.") from None


def _write(table: Table, results: Results, file: BinaryIO, format: str) -> None:
    if format == "parquet":
        from selfright.batch.tables.parquet_table import write_parquet

        write_parquet(table, results, file)
    elif format == "jsonl":
        write_json_lines(table, results, file)
    else:
        write_csv(table, results, file, format)


def _is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")
