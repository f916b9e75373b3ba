"""Reads a GGUF file's metadata and table of tensors, and checks them against the file.

The gguf package takes seconds over a large vocabulary, which every launch would pay. Here the
strings of an array are only stepped over until somebody wants them.
"""

from __future__ import annotations

import math
import mmap
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from selfright.ops.matrices import Matrix, Rows
from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import damaged
from selfright.weights.files.stored import check_not_pointer, opened, read_array, truncated
from selfright.weights.gguf.blocks import TYPES, TensorType, type_name

_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type number
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_ITEMS = 4_000_000  # in one list; the largest vocabularies have 600,000 merges
_MAX_HEADER_BYTES = 256 << 20
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Strings:
    """An array of strings. Each lies between two bounds, after the eight bytes of its length."""

    data: bytes
    bounds: list[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self.data[self.bounds[index] + 8 : self.bounds[index + 1]].decode(errors="replace")

    def all(self) -> list[str]:
        spans = zip(self.bounds, self.bounds[1:], strict=False)
        return [self.data[start + 8 : stop].decode(errors="replace") for start, stop in spans]


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # outermost first, the reverse of the file's order
    path: Path
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block * self.type.block_bytes

    def matrix(self) -> Matrix:
        """With all but the last dimension flattened into the outputs."""
        return Matrix(self.name, self.rows, self.shape[-1], self.type.format, self._read)

    def _read(self, start: int, stop: int) -> Rows:
        if not 0 <= start < stop <= self.rows:
            raise IndexError(f"{self.name} has {self.rows} rows, so no [{start}, {stop})")
        offset, count = self.offset + start * self.row_bytes, (stop - start) * self.row_bytes
        data = read_array(self.path, offset, count, np.dtype(np.uint8))
        return self.type.rows(data, self.shape[-1])


@dataclass(frozen=True)
class GgufFile:
    path: Path
    size: int
    metadata: dict[str, Any]
    table: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type number, offset
    table_end: int

    def get(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise damaged(self.path, f"its {key} is not of type {kind.__name__}")
        return value

    def need(self, key: str, kind: type[_Value]) -> _Value:
        value = self.get(key, kind)
        if value is None:
            raise damaged(self.path, f"it has no {key}")
        return value

    def tensors(self) -> list[GgufTensor]:
        alignment = self.get("general.alignment", int) or 32
        if alignment < 0 or alignment & alignment - 1:
            raise damaged(self.path, f"its alignment of {alignment} is not a power of two")
        base = end = -(-self.table_end // alignment) * alignment
        tensors = []
        for name, shape, number, offset in sorted(self.table, key=lambda entry: entry[3]):
            if number not in TYPES:
                raise CheckpointError(
                    f"The tensor {name!r} in {self.path} has type {type_name(number)}, and "
                    f"Selfright reads {', '.join(kind.name for kind in TYPES.values())}. "
                    "Use another file of this model, such as its Q4_K_M or Q8_0."
                )
            tensor = GgufTensor(name, TYPES[number], shape, self.path, base + offset)
            if not shape or 0 in shape or shape[-1] % tensor.type.block:
                raise damaged(self.path, f"{name!r} cannot be {tensor.type.name} {list(shape)}")
            if tensor.offset < end:
                raise damaged(self.path, f"{name!r} overlaps the tensor before it")
            end = tensor.offset + tensor.rows * tensor.row_bytes
            tensors.append(tensor)
        if tensors and end > self.size:
            raise truncated(self.path, self.size, end)
        return tensors


def read_gguf(path: Path) -> GgufFile:
    with opened(path) as (file, size):
        head = file.read(8)
    check_not_pointer(path, head)
    if head[:4] != b"GGUF":
        raise CheckpointError(f"{path} is not a GGUF file. Give one, or a model's folder.")
    if head[4:] not in (b"\2\0\0\0", b"\3\0\0\0"):
        raise CheckpointError(
            f"{path} is not little-endian GGUF of version 2 or 3. Use a newer file of this model."
        )
    return _read_header(path, size, path.stat().st_ctime_ns)


@lru_cache(maxsize=1)  # a process reads one file for its config, and again for its tokenizer
def _read_header(path: Path, size: int, changed: int) -> GgufFile:
    with opened(path) as (file, _), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data, path)
        tensor_count, key_count = cursor.count(), cursor.count()
        metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        table = [
            (cursor.string(), cursor.shape(), cursor.scalar("I"), cursor.scalar("Q"))
            for _ in range(tensor_count)
        ]
    return GgufFile(path, size, metadata, table, cursor.position)


class _Cursor:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self._path = data, path
        self.position = 8

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > _MAX_HEADER_BYTES:
            raise damaged(self._path, f"its metadata claims over {_MAX_HEADER_BYTES:,} bytes")
        if self.position > len(self._data):
            raise truncated(self._path, len(self._data), self.position)
        return self._data[start : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str = "Q", limit: int = _MAX_ITEMS) -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise damaged(self._path, f"it counts {count:,} items where the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.scalar("Q")).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        return tuple(self.scalar("Q") for _ in range(self.count("I", limit=4)))[::-1]

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(self._code(kind))
        kind, count = self.scalar("I"), self.count()
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise damaged(self._path, f"its metadata holds a value of unknown type {kind}")
        return _SCALARS[kind]

    def _strings(self, count: int) -> Strings:
        data, start, length_at = self._data, self.position, _LENGTH.unpack_from
        bounds, end = [0], 0
        try:
            for _ in range(count):
                end += 8 + length_at(data, start + end)[0]
                bounds.append(end)
        except (struct.error, OverflowError):
            end += 8  # past the end of the file, which `take` reports
        return Strings(self.take(end), bounds)
