"""CSV, as programs and spreadsheets save it. Every cell is text. What is ambiguous is refused."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from selfright.batch.tables.table import (
    Kind,
    Results,
    Row,
    Table,
    as_text,
    check_distinct,
    find_column,
    no_such_column,
)
from selfright.protocol.errors import ConfigError
from selfright.server.batches.input_file import BLANKS, UNDECODABLE, open_text

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 50  # for a header below a title
_STATED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a first line that Excel obeys
_FORMULA_STARTS = r"=+\-@\uff1d\uff0b\uff0d\uff20"
_FORMULA = re.compile(rf"[\t\r]|\s*[{_FORMULA_STARTS}]")
_INNER_FORMULA = re.compile(rf"[,;\t] *[{_FORMULA_STARTS}]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class CsvOptions:
    separator: str | None = None
    encoding: str | None = None
    skip_lines: int | None = None


class CsvTable:
    unit = "Line"

    def __init__(
        self, path: str, name: str, needed: Sequence[str], options: CsvOptions, max_bytes: int
    ) -> None:
        """The separator is the one with which the header has the `needed` columns."""
        csv.field_size_limit(max_bytes)
        self._path, self._name, self._encoding = path, name, options.encoding
        self._max_bytes = max_bytes
        with self._open() as file:
            self.is_plain_utf8 = file.encoding == "utf-8"
            lines = itertools.islice(self._lines(file), options.skip_lines, None)
            start = list(itertools.islice(lines, _LINES_SEARCHED))
        stated = _STATED_SEPARATOR.fullmatch(start[0]) if start else None
        separators = options.separator or (stated[1] if stated else _SEPARATORS)
        blank = len(list(itertools.takewhile(_is_blank, start[bool(stated) :]))) + bool(stated)
        self._above = (options.skip_lines or 0) + blank
        self._is_header_stated = options.skip_lines is not None
        self.separator, self._is_spaced, self.header = self._find_header(
            start[blank:], separators, needed
        )
        names = [cell if cell.strip() else f"column_{n}" for n, cell in enumerate(self.header, 1)]
        check_distinct(name, names)
        self.columns: Mapping[str, Kind] = dict.fromkeys(names, str)

    def rows(self, needed: Sequence[str] | None = None) -> Iterator[Row]:
        width = len(self.columns)
        first: tuple[int, int] | None = None  # the line of the first row with text, and its width
        for number, cells in itertools.islice(self._records(), 1, None):
            if not cells or (len(cells) == 1 < width and _is_blank(cells[0])):
                continue
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise self._wrong_width(number, len(cells))
            # Some programs end every row with a separator. If only some rows have a cell to spare,
            # a separator in their text may have pushed an empty last cell out.
            if any(cells):
                first = first or (number, len(cells))
                if len(cells) != first[1]:
                    wider = first if first[1] > len(cells) else (number, len(cells))
                    raise self._wrong_width(*wider)
            yield Row(number, dict(zip(self.columns, cells, strict=False)))

    def _wrong_width(self, number: int, count: int) -> ConfigError:
        width = len(self.columns)
        advice = "" if width > 1 else " If it has one column, pass --separator tab."
        return ConfigError(
            f"Line {number} of {self._name} has {count} cells, but its header (line "
            f"{self._above + 1}) has {width}. A cell that holds {self.separator!r} or a "
            f"line break must be in double quotes.{advice}"
        )

    def _open(self) -> AbstractContextManager[io.TextIOWrapper]:
        return open_text(self._path, self._name, self._encoding, newline="")

    def _lines(self, file: io.TextIOWrapper) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(self._max_bytes + 1), ""), 1):
            if UNDECODABLE in line:
                raise ConfigError(
                    f"Line {number} of {self._name} is not valid "
                    f"{file.encoding.removesuffix('-sig').upper()}. Save it as CSV UTF-8, or name "
                    "its encoding, such as --encoding cp1252."
                )
            if len(line) > self._max_bytes:
                raise ConfigError(
                    f"Line {number} of {self._name} is longer than {self._max_bytes} characters "
                    "(--max-body-bytes)."
                )
            yield line

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """From the header on, each with the line that it begins on."""
        with self._open() as file:
            lines = itertools.islice(self._lines(file), self._above, None)
            reader = csv.reader(
                lines, delimiter=self.separator, skipinitialspace=self._is_spaced, strict=True
            )
            number = self._above + 1
            try:
                for cells in reader:
                    yield number, cells
                    number = self._above + reader.line_num + 1
            except csv.Error as error:
                raise ConfigError(
                    f"The row at line {number} of {self._name} has a stray or unclosed quote "
                    f'({error}). Put the whole cell in quotes, and write each quote in it as "".'
                ) from None

    def _find_header(
        self, lines: Sequence[str], separators: str, needed: Sequence[str]
    ) -> tuple[str, bool, list[str]]:
        if not lines:
            raise ConfigError(f"{self._name} is empty: it has no header.")

        def best_reading(at: int) -> tuple[int, str, bool, list[str]]:
            """With the number of needed columns that it lacks."""
            readings = [(each, *_first_record(lines[at:], each)) for each in separators]
            scored = [(sum(find_column(n, r[2]) is None for n in needed), *r) for r in readings]
            return min(scored, key=lambda reading: (reading[0], -len(reading[3])))

        lacking, separator, is_spaced, header = best_reading(0)
        is_doubtful = _named(header) == 1 or not set(needed) <= set(header)
        may_be_a_title = lacking or (is_doubtful and not self._is_header_stated)
        for at in range(1, len(lines) if may_be_a_title else 0):
            # A title may be a column's own name, but it does not name as many columns.
            lacking_below, *_, below = best_reading(at)
            if not lacking_below and (lacking or _named(below) > 1):
                above = self._above + at
                raise ConfigError(
                    f"Line {self._above + 1} of {self._name} seems to be a title, and line "
                    f"{above + 1} the header. If so, pass --skip-lines {above}"
                    f"{'' if lacking else f', or else --skip-lines {self._above}'}."
                )
        for name in needed:
            if find_column(name, header) is None:
                raise no_such_column(self._name, name, header)
        return separator, is_spaced, header


def _first_record(lines: Sequence[str], separator: str) -> tuple[bool, list[str]]:
    """Whether a space follows every separator, as when a person types it, and its cells."""
    with suppress(csv.Error):
        first, *rest = next(csv.reader(lines, delimiter=separator)) or [""]
        is_spaced = first == first.strip() and {cell[:1] for cell in rest} == {" "}
        return is_spaced, next(csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced))
    return False, []


def _is_blank(text: str) -> bool:
    return not text.strip(BLANKS)


def _named(header: Sequence[str]) -> int:
    return sum(not _is_blank(cell) for cell in header)


def write_csv(table: Table, results: Results, file: BinaryIO, format: str) -> None:
    """What a spreadsheet saved keeps its semicolons and byte-order mark, so that it opens again."""
    header, separator = list(table.columns), ","
    if isinstance(table, CsvTable):
        header, separator = table.header, ";" if table.separator == ";" else ","
        if not table.is_plain_utf8:
            file.write("\ufeff".encode())
    delimiter = "\t" if format == "tsv" else separator
    writer = csv.writer(_UnixLines(file), delimiter=delimiter)
    # A spreadsheet may split at commas, semicolons and tabs alike, unless they are in quotes.
    quoting_writer = csv.writer(_UnixLines(file), delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow([*header, *results.columns])
    for row, added in zip(table.rows(), results.rows, strict=True):
        own = (as_text(row.cells.get(name)) for name in table.columns)
        texts = list(map(_never_a_formula, added))
        needs_quotes = any(delimiter not in text and _INNER_FORMULA.search(text) for text in texts)
        (quoting_writer if needs_quotes else writer).writerow([*own, *texts])


def _never_a_formula(value: Any) -> str:
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class _UnixLines:
    """Told to end its rows with LF, `csv` would leave a cell that holds a CR unquoted."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, row: str) -> None:
        self._file.write(row.removesuffix("\r\n").encode() + b"\n")
