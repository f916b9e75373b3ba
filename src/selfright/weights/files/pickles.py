"""Finds where the tensors of a pytorch_model.bin lie, in its zip or its legacy layout.

Both layouts keep each storage as plain bytes, so tensors are then read in place like any other.
"""

from __future__ import annotations

import math
import struct
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from selfright.ops.matrices import Floats
from selfright.protocol.errors import CheckpointError
from selfright.weights.files import unpickler
from selfright.weights.files.layout import damaged
from selfright.weights.files.stored import (
    DENSE,
    DTYPES,
    MAX_DIMENSIONS,
    StoredTensor,
    check_not_pointer,
    extent,
    opened,
    truncated,
    widen,
)
from selfright.weights.files.unpickler import Call, Name, Persistent, unpickle

_MAX_PICKLE_BYTES = 16 << 20
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # signature, and the lengths of its name and extra field


class _View(NamedTuple):
    """A tensor, as a strided view of a storage."""

    storage: str
    item_bytes: int  # of the storage's own type
    dtype: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Contents = tuple[dict[str, _View], dict[str, range]]  # tensors, and each storage's bytes


def read_pickle(path: Path) -> list[StoredTensor]:
    with opened(path) as (file, size):
        head = file.read(8)
        check_not_pointer(path, head)
        file.seek(0)
        try:
            views, storages = (_read_zip if head[:2] == b"PK" else _read_legacy)(file, size)
            end = max((span.stop for span in storages.values()), default=0)
            if end > size:
                raise truncated(path, size, end)
            return [_place(name, view, storages, path) for name, view in views.items()]
        except unpickler.ForbiddenNameError as name:
            raise CheckpointError(
                f"{path} refers to {str(name)!r}, which is not part of a tensor. Selfright never "
                "runs a checkpoint's code. Use the model's safetensors files."
            ) from None
        except CheckpointError:
            raise
        except ValueError as error:
            raise damaged(path, str(error)[:300]) from None


def read_lone_tensor(data: bytes) -> Floats:
    """From what torch.save writes for one tensor of floats. Anything else raises ValueError."""
    try:
        views, storages = _read_zip(BytesIO(data), len(data), lone="it")
    except unpickler.ForbiddenNameError as name:
        raise ValueError(f"it refers to {str(name)!r}, which is not part of a tensor") from None
    view = views["it"]
    if view.dtype not in (*DENSE, "F64"):
        raise ValueError(f"it holds {view.dtype}, and not floats")
    if any(span.stop > len(data) for span in storages.values()):
        raise ValueError("it is truncated")
    dtype, offset = DTYPES[view.dtype], _place("it", view, storages, Path()).offset
    strides = [min(stride, len(data)) * dtype.itemsize for stride in view.strides]
    values = np.ndarray(view.shape, dtype, data, offset, strides).copy()
    with np.errstate(over="ignore"):
        return widen(view.dtype, values)


def _read_zip(file: BinaryIO, size: int, lone: str | None = None) -> _Contents:
    """With `lone`, it holds one tensor, which gets that name."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
        raise ValueError(f"it is truncated, or not a sound zip archive ({error})") from None
    spans = {}
    for entry in entries:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{entry.filename!r} is compressed, which torch.save never does")
        if not 0 <= entry.header_offset <= size - _ZIP_ENTRY.size:
            raise ValueError(f"{entry.filename!r} lies outside the file")
        file.seek(entry.header_offset)
        signature, *lengths = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
        if signature != b"PK\3\4":
            raise ValueError(f"{entry.filename!r} is not where the archive says")
        start = entry.header_offset + _ZIP_ENTRY.size + sum(lengths)
        spans[entry.filename.partition("/")[2]] = range(start, start + entry.file_size)

    def content(name: str) -> bytes:
        if name not in spans:
            raise ValueError(f"it has no {name}")
        file.seek(spans[name].start)
        return file.read(min(spans[name].stop - spans[name].start, _MAX_PICKLE_BYTES))

    if "byteorder" in spans and content("byteorder") != b"little":
        raise ValueError("it is not little-endian")
    state = unpickle(BytesIO(content("data.pkl")))
    views = _views({lone: state} if lone else state)
    return views, {name.removeprefix("data/"): span for name, span in spans.items()}


def _read_legacy(file: BinaryIO, size: int) -> _Contents:
    """Five pickles, and then each storage's length and bytes."""
    stream = BytesIO(file.read(min(size, _MAX_PICKLE_BYTES)))
    if unpickle(stream) != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _version, system, state, keys = (unpickle(stream) for _ in range(4))
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise ValueError("it is not little-endian")
    views = _views(state)
    item_bytes = {view.storage: view.item_bytes for view in views.values()}
    if not isinstance(keys, list) or not all(type(k) is str and k in item_bytes for k in keys):
        raise ValueError("its list of storages does not match its tensors")
    storages = {}
    position = stream.tell()
    for key in keys:
        file.seek(min(position, size))
        start = position + 8
        position = start + int.from_bytes(file.read(8), "little") * item_bytes[key]
        storages[key] = range(start, position)
    return views, storages


def _views(state: Any) -> dict[str, _View]:
    if not isinstance(state, dict):
        raise ValueError("it does not hold a dictionary of tensors")
    return {str(name): _view(name, value) for name, value in state.items()}


def _view(name: object, value: Any) -> _View:
    match value:
        case Call(unpickler.REBUILD_PARAMETER, (tensor, *_)):
            value = tensor
    match value:
        case Call(
            unpickler.REBUILD_TENSOR | unpickler.REBUILD_UNTYPED_TENSOR,
            (Persistent(identity), first, tuple(shape), tuple(strides), *rest),
        ) if len(shape) == len(strides) <= MAX_DIMENSIONS:
            numbers = (first, *shape, *strides)
            if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
                raise ValueError(f"{name!r} has an impossible shape")
        case _:
            raise ValueError(f"{name!r} is not a tensor")
    match identity:
        # A sixth field, in the legacy layout, could make the storage a view of another.
        case ("storage", Name(kind), str(key), _, _, *view) if (
            kind in unpickler.STORAGE_TYPES and not any(view)
        ):
            storage_dtype = dtype = unpickler.STORAGE_TYPES[kind]
        case _:
            raise ValueError(f"{name!r} has no storage")
    if value.function == unpickler.REBUILD_UNTYPED_TENSOR:
        match rest:
            case [_, _, Name(kind), *_] if kind in unpickler.ELEMENT_TYPES:
                dtype = unpickler.ELEMENT_TYPES[kind]
            case _:
                raise ValueError(f"{name!r} has no type")
    return _View(key, DTYPES[storage_dtype].itemsize, dtype, first, shape, strides)


def _place(name: str, view: _View, storages: dict[str, range], path: Path) -> StoredTensor:
    if view.storage not in storages:
        raise ValueError(f"the storage of {name!r} is missing")
    span, item_bytes = storages[view.storage], DTYPES[view.dtype].itemsize
    # Strides of 0 could spread a few bytes over any size, so the size must fit as well.
    needed = view.first + max(extent(view.shape, view.strides), math.prod(view.shape))
    if needed * item_bytes > len(span):
        raise ValueError(f"{name!r} is larger than its storage")
    row_major = all(
        length == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    offset = span.start + view.first * item_bytes
    return StoredTensor(
        name, view.dtype, view.shape, path, offset, None if row_major else view.strides
    )
