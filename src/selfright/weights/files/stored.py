"""A tensor that lies in a file, and reads of its parts.

Each read opens the file, fills a new array and closes it. So nothing is mapped into the process,
no descriptor stays open, and any thread may read.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from selfright.ops.matrices import Dense, Floats, widen_bfloat16
from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import unreadable

# By safetensors' names. The floats that NumPy lacks travel as unsigned integers.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for code, names in {
        "<f8": "F64",
        "<f4": "F32",
        "<f2": "F16",
        "<u2": "BF16 U16",
        "u1": "U8 BOOL F8_E4M3 F8_E5M2 F8_E8M0",
        "i1": "I8",
        "<i2": "I16",
        "<i4": "I32",
        "<u4": "U32",
        "<i8": "I64",
        "<u8": "U64",
    }.items()
    for name in names.split()
}
DENSE = {"F32": Dense("float32"), "F16": Dense("float16"), "BF16": Dense("bfloat16")}
MAX_DIMENSIONS = 16


def widen(dtype: str, values: NDArray[Any]) -> Floats:
    return widen_bfloat16(values) if dtype == "BF16" else values.astype(np.float32, copy=False)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Its reader has checked that it lies wholly inside its file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    strides: tuple[int, ...] | None = None  # in elements; None for row-major

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Elements [start, stop), in row-major order."""
        stop = self.size if stop is None else stop
        if not 0 <= start <= stop <= self.size:
            raise IndexError(f"{self.name} has {self.size} elements, so no [{start}, {stop})")
        dtype = DTYPES[self.dtype]
        if self.strides is None:
            return read_array(self.path, self.offset + start * dtype.itemsize, stop - start, dtype)
        span = read_array(self.path, self.offset, extent(self.shape, self.strides), dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(span, self.shape, strides).flat[start:stop]

    def rows(self, start: int, stop: int, width: int) -> NDArray[Any]:
        return self.read(start * width, stop * width).reshape(stop - start, width)

    def floats(self, start: int = 0, stop: int | None = None) -> Floats:
        return widen(self.dtype, self.read(start, stop))

    def float_columns(self, start: int, stop: int) -> Floats:
        """Columns [start, stop) of a small 2-D tensor, as rows."""
        return widen(self.dtype, self.read().reshape(self.shape)[:, start:stop].T.copy())

    def check_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            raise CheckpointError(
                f"The tensor {self.name} in {self.path} has type {self.dtype}, where "
                f"{' or '.join(dtypes)} is needed. Check quantization_config in config.json."
            )

    def misshapen(self, *expected: int) -> CheckpointError:
        return misshapen(self.name, self.path, self.shape, expected)


_Tensor = TypeVar("_Tensor")


class TensorTable(dict[str, _Tensor]):
    """A checkpoint's tensors by name, which remembers those that the model has asked for."""

    def __init__(self, source: Path) -> None:
        super().__init__()
        self._source = source
        self._used: set[str] = set()

    def use(self, name: str) -> _Tensor:
        if name not in self:
            raise CheckpointError(
                f"The tensor {name} is missing from {self._source}, which has {len(self)} others. "
                "Check that the config and --hf-overrides fit these weights."
            )
        self._used.add(name)
        return self[name]

    def unused(self) -> list[str]:
        return [name for name in self if name not in self._used]


class Transposer:
    """Serves the columns of a 2-D tensor as rows, or of the one at `index` in a stack.

    Every range of columns touches the whole tensor, so the tensor is held while it is being
    loaded: from the first read until as many columns as it has were served.
    """

    # Three for all instances, in case some are never read to their end.
    _held: LRUCache[Transposer, NDArray[Any]] = LRUCache(3)
    _lock = threading.Lock()

    def __init__(self, tensor: StoredTensor, index: int = 0) -> None:
        self._tensor = tensor
        self._index = index
        self._served = 0

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        with self._lock:
            whole = self._held.pop(self, None)
            if whole is None:
                height, width = self._tensor.shape[-2:]
                whole = self._tensor.rows(self._index * height, (self._index + 1) * height, width)
            self._served += stop - start
            if self._served >= whole.shape[1]:
                self._served = 0
            else:
                self._held[self] = whole
        rows = np.empty((stop - start, len(whole)), whole.dtype)
        for first in range(0, len(whole), 128):  # in bands that stay in the CPU's cache
            rows[:, first : first + 128] = whole[first : first + 128, start:stop].T
        return rows


def columns_of(
    tensor: StoredTensor, outputs: int, inputs: int
) -> Callable[[int, int], NDArray[Any]]:
    """Reads [inputs, outputs] as its transpose, and a stack of them as one after another."""
    if tensor.shape[-2:-1] != (inputs,) or tensor.size != outputs * inputs:
        raise tensor.misshapen(inputs, outputs)
    width = tensor.shape[-1]
    parts = [Transposer(tensor, index) for index in range(outputs // width)]

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = [
            parts[at].rows(max(start - at * width, 0), min(stop - at * width, width))
            for at in range(start // width, -(-stop // width))
        ]
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    return read


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie between a strided tensor's first and last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """A file and its size, with the system's errors explained."""
    try:
        with path.open("rb") as file:
            yield file, os.fstat(file.fileno()).st_size
    except OSError as error:
        raise unreadable(path, error) from None


def fingerprint(files: Iterable[Path], settings: dict[str, Any]) -> str:
    """Hashing all the bytes would take too long, so it covers sizes, times and a spread of bytes.

    A copy that keeps the files' times, as on another node, has the same fingerprint.
    """
    digest = hashlib.sha256(json.dumps(settings, default=str).encode())
    for path in files:
        with opened(path) as (file, size):
            digest.update(f"{path.name!r} {size} {os.fstat(file.fileno()).st_mtime_ns}".encode())
            for offset in range(0, size, size // 32 + 1):
                digest.update(os.pread(file.fileno(), 512, offset))
    return digest.hexdigest()


def misshapen(
    name: str, path: Path, shape: tuple[int, ...], expected: tuple[int, ...]
) -> CheckpointError:
    advice = "Check that the config and --hf-overrides fit these weights."
    is_table = name.endswith(("embed_tokens.weight", "wte.weight", "word_embeddings.weight"))
    if is_table and len(shape) == 2 and shape[1:] == expected[1:]:
        advice = f"If tokens were added in training, set vocab_size in the config to {shape[0]}."
    return CheckpointError(
        f"The tensor {name} in {path} has shape {list(shape)}, but the config calls for "
        f"{list(expected)}. {advice}"
    )


def truncated(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated: it has {size:,} bytes, and needs at least {needed:,}. "
        "Download or copy it again."
    )


def check_not_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version "):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")


def read_array(path: Path, offset: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.empty(count, dtype)
    rest = array.view(np.uint8).data
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            while rest:
                done = os.preadv(fd, [rest], offset)
                if not done:
                    raise truncated(path, os.fstat(fd).st_size, offset + len(rest))
                rest, offset = rest[done:], offset + done
        finally:
            os.close(fd)
    except OSError as error:
        raise unreadable(path, error) from None
    return array
