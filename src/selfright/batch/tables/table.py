"""What the formats have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec

from selfright.protocol.errors import ConfigError

# A column's kind is the Python type of its values: one of these, a list of one, or Any.
Kind = Any
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Float32 = Annotated[float, "float32"]

MOST_COLUMNS = 16_384  # as in a spreadsheet
_NAMES_SHOWN = 20


class Row(NamedTuple):
    number: int  # of the table's `unit`s, as an editor counts
    cells: dict[str, Any]  # msgspec.Raw, where the file holds JSON


class Table(Protocol):
    """It can be read any number of times, a row at a time."""

    unit: str  # "Line" or "Row"
    columns: Mapping[str, Kind]

    def rows(self, needed: Sequence[str] | None = None) -> Iterator[Row]:
        """Columns that are not `needed` may be left out."""


class Results(NamedTuple):
    columns: Mapping[str, Kind]
    rows: Iterator[Sequence[Any]]  # one for each of the table's


def as_text(cell: Any) -> str:
    if isinstance(cell, str | float):
        return str(cell)
    text = as_json(cell)
    if text.startswith(b'"'):
        return msgspec.json.decode(text, type=str)
    return "" if text == b"null" else text.decode()


def as_json(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=str)


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """Case, and spaces around a name, count only where they tell two columns apart."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def no_such_column(table: str, wanted: str, names: Sequence[str]) -> ConfigError:
    shown = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN]) or "none"
    more = ", and more" if len(names) > _NAMES_SHOWN else ""
    return ConfigError(f"{table} has no column {wanted!r}. Its columns are: {shown}{more}.")


def check_distinct(table: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ConfigError(f"{table} has {count} columns named {name!r}. Rename all but one.")
