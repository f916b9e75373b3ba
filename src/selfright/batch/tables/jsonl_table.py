"""JSON Lines: an object for each row. A value that stays JSON keeps its very spelling."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, get_args

import msgspec

from selfright.batch.tables.table import MOST_COLUMNS, Int64, Kind, Results, Row, Table, as_json
from selfright.protocol.errors import ConfigError
from selfright.server.batches.input_file import open_text, split_lines

_EXACT_IN_A_FLOAT = 2**53


class JsonLinesTable:
    unit = "Line"

    def __init__(self, path: str, name: str, encoding: str | None, max_bytes: int) -> None:
        """Its columns are all the keys that any row has, so it is read through once."""
        self._path, self._name, self._encoding, self._max_bytes = path, name, encoding, max_bytes
        seen: dict[str, set[Kind]] = {}
        for _, cells in self._objects(dict[str, Any]):
            for key, value in cells.items():
                seen.setdefault(key, set()).update(_kinds_of(value))
            if len(seen) > MOST_COLUMNS:
                raise ConfigError(f"The rows of {name} have over {MOST_COLUMNS} different keys.")
        self.columns: Mapping[str, Kind] = {key: _common_kind(seen[key]) for key in seen}

    def rows(self, needed: Sequence[str] | None = None) -> Iterator[Row]:
        return self._objects(dict[str, msgspec.Raw])

    def _objects(self, form: Any) -> Iterator[Row]:
        with open_text(self._path, self._name, self._encoding) as file:
            for line in split_lines(self._name, file, self._max_bytes):
                where = f"Line {line.number} of {self._name}"
                if line.problem:
                    raise ConfigError(f"{where} cannot be read: {line.problem}.")
                try:
                    yield Row(line.number, msgspec.json.decode(line.data, type=form))
                except (msgspec.DecodeError, RecursionError) as error:
                    has_nan = b"NaN" in line.data or b"Infinity" in line.data
                    advice = " JSON has no NaN or Infinity: write null." if has_nan else ""
                    raise ConfigError(f"{where} is not a JSON object: {error}.{advice}") from None


def _kinds_of(value: Any) -> set[Kind]:
    """`int` is an integer that a float holds too, and `list` says that the others are items."""
    if isinstance(value, list):
        return {list, *(list[_scalar_kind(item)] for item in value if item is not None)}  # type: ignore[misc]
    return set() if value is None else {_scalar_kind(value)}


def _scalar_kind(value: Any) -> Kind:
    if type(value) is int and abs(value) > _EXACT_IN_A_FLOAT:
        return Int64 if abs(value) < 2**63 else Any
    return Any if isinstance(value, list | dict) else type(value)


def _common_kind(kinds: set[Kind]) -> Kind:
    """The one that holds every value exactly."""
    if list in kinds:
        items = [get_args(kind) for kind in kinds - {list}]
        if not all(items) or Int64 in kinds:
            return Any
        item = _common_kind({each[0] for each in items})
        return Any if item is Any else list[item]  # type: ignore[valid-type]
    for kind, holds in ((str, {str}), (bool, {bool}), (Int64, {int, Int64}), (float, {int, float})):
        if kinds <= holds:
            return kind
    return Any


def write_json_lines(table: Table, results: Results, file: BinaryIO) -> None:
    for row, added in zip(table.rows(), results.rows, strict=True):
        file.write(as_json(row.cells | dict(zip(results.columns, added, strict=True))) + b"\n")
