"""Reads a safetensors file's table of contents, and checks every entry against the file."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import msgspec

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import MAX_JSON_BYTES, damaged
from selfright.weights.files.stored import (
    DTYPES,
    MAX_DIMENSIONS,
    StoredTensor,
    check_not_pointer,
    opened,
    truncated,
)

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]


_header = msgspec.json.Decoder(dict[str, msgspec.Raw])
_entry = msgspec.json.Decoder(_Entry)


def read_safetensors(path: Path) -> list[StoredTensor]:
    with opened(path) as (file, size):
        head = file.read(8)
        check_not_pointer(path, head)
        length = int.from_bytes(head, "little")
        if length > MAX_JSON_BYTES:
            raise damaged(path, f"its header claims {length:,} bytes, so it is not safetensors")
        base = 8 + length
        if base > size:
            raise truncated(path, size, base)
        entries = _parse(file.read(length), path)

    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in DTYPES:
            raise CheckpointError(
                f"The tensor {name!r} in {path} has the unsupported type {entry.dtype!r}. "
                "Use a checkpoint in another format."
            )
        start, stop = entry.data_offsets
        if stop - start != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
            raise damaged(
                path, f"{name!r} is {entry.dtype} {list(entry.shape)} in {stop - start:,} bytes"
            )
        if start != end:
            raise damaged(path, f"{name!r} starts at byte {start:,} of the data, not at {end:,}")
        end = stop
    if base + end > size:
        raise truncated(path, size, base + end)
    if base + end < size:
        raise damaged(path, f"{size - base - end:,} bytes follow its last tensor")
    return [
        StoredTensor(name, entry.dtype, entry.shape, path, base + entry.data_offsets[0])
        for name, entry in entries.items()
    ]


def _parse(header: bytes, path: Path) -> dict[str, _Entry]:
    where = "its header"
    entries = {}
    try:
        for name, raw in _header.decode(header).items():
            if name != "__metadata__":
                where = f"the entry of {name!r}"
                entries[name] = _entry.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, f"{where} is malformed ({error})") from None
    return entries
