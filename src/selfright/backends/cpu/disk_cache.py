"""Keeps converted weights on disk, so that the next start need not pack or quantise them again.

One file holds one checkpoint in one layout: the matrices' bytes, a JSON index with each one's
checksum, and a trailer that finds and checks the index. Nothing here can fail a start: whatever
is missing, damaged or unwritable is converted from the checkpoint instead. The exception is a file
that is mapped, for experts that do not fit in memory.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import math
import mmap
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import platformdirs
import xxhash

from selfright import __version__
from selfright.protocol.errors import ConfigError
from selfright.system.host import format_bytes

Buffer = Any  # anything contiguous that memoryview accepts

WORTH_KEEPING_SECONDS = 1.0
_DEFAULT_GB = 20
_SPARE_DISK_BYTES = 1 << 30  # a cache must never be what fills a disk
_FORMAT = 1
_TRAILER = struct.Struct("<QQ")  # the index's length and checksum
_CHUNK = 1 << 20  # small enough to be checksummed while it is still in the CPU's cache
_COMPLETE, _PARTIAL = ".weights", ".weights-partial"
# The folder may hold the user's files too. Ours have a digest's name, or one from mkstemp.
_COMPLETE_NAME = re.compile(r"[0-9a-f]{32}\.weights")
_PARTIAL_NAME = re.compile(r"tmp[a-z0-9_]{8}\.weights-partial")

_log = logging.getLogger(__name__)


class _Entry(msgspec.Struct, array_like=True):
    offset: int
    sizes: list[int]
    checksum: int


class _Origin(msgspec.Struct, frozen=True):
    """Only for people to read."""

    model: bytes = b""
    quantization: str | None = None


class _Index(msgspec.Struct):
    identity: str
    entries: dict[str, _Entry]
    origin: _Origin = _Origin()


class Converted(NamedTuple):
    path: Path
    size: int
    model: str  # the checkpoint's path, or empty if the file does not say
    quantization: str | None


class DiskCache:
    """Call `read` for each matrix, convert those that it lacks, then call `keep` once."""

    def __init__(self, folder: Path, bound: int, identity: str, origin: _Origin) -> None:
        self._bound = bound
        self._origin = origin
        self._identity = identity
        self._path = folder / _file_name(identity)
        self._entries: dict[str, _Entry] = {}
        self._damaged = False
        self._missed = False
        self._mapping: memoryview | None = None
        try:
            with open(self._path, "rb") as file:
                self._entries = _read_index(file, self._path.name).entries
        except ValueError:
            self._damaged = True
        except OSError:
            return
        with suppress(OSError):
            os.utime(self._path)  # eviction goes by this time

    @classmethod
    def open(
        cls,
        fingerprint: str | None,
        variant: str,
        model: str = "",
        quantization: str | None = None,
        mapped: bool = False,
    ) -> DiskCache | None:
        """`variant` names all else that decides the bytes. Dummy weights have no fingerprint."""
        bound, folder = _bound(mapped), cache_folder()
        if fingerprint is None or bound == 0 or folder is None:
            return None
        origin = _Origin(os.fsencode(model), quantization)
        return cls(folder, bound, f"{_FORMAT} {__version__} {variant} {fingerprint}", origin)

    def read(self, key: str, allocate: Callable[[Sequence[int]], Sequence[Buffer]]) -> bool:
        """Fills the buffers that `allocate` returns for the stored sizes. Safe on any thread.

        After False, those buffers may hold anything.
        """
        entry = self._entries.get(key)
        if entry is None:
            self._missed = True
            return False
        try:
            # Another process may have replaced the file by now: the checksum tells.
            with open(self._path, "rb") as file:
                _read_entry(file, entry, allocate(entry.sizes))
        except (OSError, ValueError):
            self._damaged = True
            return False
        return True

    def keep(
        self, matrices: Mapping[str, Sequence[Buffer]], seconds_converting: float
    ) -> threading.Thread | None:
        """Starts writing all the matrices, which must not change, if that is worth it."""
        slow = self._missed and seconds_converting > WORTH_KEEPING_SECONDS
        if self._damaged:
            _log.info("The cached weights in %s are damaged, so are being rebuilt.", self._path)
        elif not slow:
            return None
        views = {key: [_bytes(part) for part in parts] for key, parts in matrices.items()}
        writer = threading.Thread(target=self._store, args=[views], name="disk-cache", daemon=True)
        writer.start()
        return writer

    def map(self, key: str) -> memoryview | None:
        """The matrix where it lies in the file, or None if it is missing or damaged."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        if self._mapping is None:
            try:
                with open(self._path, "rb") as file:
                    self._mapping = _mapped(file)
            except (FileNotFoundError, ValueError):
                return None
        view = self._mapping[entry.offset : entry.offset + sum(entry.sizes)]
        return view if xxhash.xxh3_64_intdigest(view) == entry.checksum else None

    def write_and_map(self, matrices: Iterable[tuple[str, Buffer]], size: int) -> None:
        """Replaces the file, one matrix at a time. `size` is their total. Raises OSError."""
        self._entries, self._mapping = {}, None
        with self._replacing(size) as file:
            self._entries = self._write(file, ((key, [_bytes(data)]) for key, data in matrices))
            self._mapping = _mapped(file)  # now, since another process may evict the file

    def remove(self) -> None:
        """What is mapped stays readable."""
        self._path.unlink(missing_ok=True)

    def _store(self, matrices: Mapping[str, Sequence[memoryview]]) -> None:
        size = sum(part.nbytes for parts in matrices.values() for part in parts)
        try:
            with self._replacing(size) as file:
                self._write(file, matrices.items())
        except OSError as error:
            _log.info(
                "Converted weights are not kept in %s, so the next start converts them again: %s",
                self._path.parent,
                error,
            )

    @contextmanager
    def _replacing(self, size: int) -> Iterator[BinaryIO]:
        folder = self._path.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.remove()
        _make_room(folder, size, self._bound)
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=folder)
        try:
            # No fsync: a file that a power cut tears fails its checksums and is rebuilt.
            with open(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield file
                os.replace(partial, self._path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _write(
        self, file: BinaryIO, matrices: Iterable[tuple[str, Sequence[memoryview]]]
    ) -> dict[str, _Entry]:
        entries = {}
        for key, parts in matrices:
            offset, digest = file.tell(), xxhash.xxh3_64()
            for chunk in _chunks(parts):
                digest.update(chunk)
                file.write(chunk)
            entries[key] = _Entry(offset, [part.nbytes for part in parts], digest.intdigest())
        encoded = msgspec.json.encode(_Index(self._identity, entries, self._origin))
        file.write(encoded + _TRAILER.pack(len(encoded), xxhash.xxh3_64_intdigest(encoded)))
        file.flush()
        return entries


def why_not_mapped(size: int) -> str | None:
    """Why a file of this size could not be written, even with every other one evicted."""
    bound, folder = _bound(mapped=True), cache_folder()
    if folder is None:
        return "there is no folder for it: set SELFRIGHT_CACHE_DIR"
    if size > bound:
        return f"SELFRIGHT_CACHE_GB allows only {format_bytes(bound)}"
    try:
        free = shutil.disk_usage(
            next(filter(Path.exists, (folder, *folder.absolute().parents)))
        ).free
        room = max(free + sum(file.size for file in converted_files()) - _SPARE_DISK_BYTES, 0)
    except OSError as error:
        return f"{folder} cannot be used ({error.strerror}): set SELFRIGHT_CACHE_DIR"
    if size > room:
        return f"{folder} has room for only {format_bytes(room)}: set SELFRIGHT_CACHE_DIR"
    return None


def converted_files() -> list[Converted]:
    """Those that this cache wrote, and that are whole."""
    folder, found = cache_folder(), []
    if folder is None or not folder.is_dir():
        return []
    for path in sorted(_regular_files(folder, _COMPLETE_NAME)):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            origin, size = _read_index(file, path.name).origin, os.fstat(file.fileno()).st_size
            found.append(Converted(path, size, os.fsdecode(origin.model), origin.quantization))
    return found


def _file_name(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:32] + _COMPLETE


def _read_index(file: BinaryIO, name: str) -> _Index:
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
    if end < 0:
        raise ValueError("no trailer")
    file.seek(end)
    length, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
    if length > min(end, 1 << 28):
        raise ValueError("impossible index length")
    file.seek(end - length)
    encoded = file.read(length)
    if xxhash.xxh3_64_intdigest(encoded) != checksum:
        raise ValueError("wrong index checksum")
    try:
        index = msgspec.json.decode(encoded, type=_Index)
    except msgspec.DecodeError as error:
        raise ValueError("not an index") from error
    if _file_name(index.identity) != name:
        raise ValueError("another checkpoint's file")
    return index


def _mapped(file: BinaryIO) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _bytes(buffer: Buffer) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _chunks(parts: Sequence[memoryview]) -> list[memoryview]:
    return [part[at : at + _CHUNK] for part in parts for at in range(0, part.nbytes, _CHUNK)]


def _read_entry(file: Any, entry: _Entry, buffers: Sequence[Buffer]) -> None:
    parts = [_bytes(buffer) for buffer in buffers]
    if [part.nbytes for part in parts] != entry.sizes:
        raise ValueError("wrong sizes")
    file.seek(entry.offset)
    digest = xxhash.xxh3_64()
    for chunk in _chunks(parts):
        if file.readinto(chunk) != chunk.nbytes:
            raise ValueError("cut short")
        digest.update(chunk)
    if digest.intdigest() != entry.checksum:
        raise ValueError("wrong checksum")


def _make_room(folder: Path, size: int, bound: int) -> None:
    """Evicts the least recently used files, unless `size` bytes would not fit even then."""
    if size > bound:
        raise OSError(f"{size:,} bytes exceed SELFRIGHT_CACHE_GB, which allows {bound:,}")
    being_written = 0
    for partial in _regular_files(folder, _PARTIAL_NAME):
        with suppress(OSError), open(partial, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                being_written += os.fstat(file.fileno()).st_size
            else:
                partial.unlink()  # nobody holds its lock, so its writer is dead
    files = []
    for path in _regular_files(folder, _COMPLETE_NAME):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            _read_index(file, path.name)  # only a file that this cache wrote has one
            status = os.fstat(file.fileno())
            files.append((status.st_mtime_ns, status.st_size, path))
    held = sum(length for _, length, _ in files)
    free = shutil.disk_usage(folder).free
    room = min(bound - being_written, held + free - _SPARE_DISK_BYTES)
    if size > room:
        raise OSError(f"there is room for {max(room, 0):,} bytes, and they take {size:,}")
    for _, length, path in sorted(files):
        if held + size > room:
            path.unlink(missing_ok=True)
            held -= length


def _regular_files(folder: Path, name: re.Pattern[str]) -> Iterator[Path]:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if name.fullmatch(path.name) and stat.S_ISREG(path.lstat().st_mode):
                yield path


def cache_folder() -> Path | None:
    if given := os.environ.get("SELFRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(given))
    with suppress(RuntimeError):  # a user with no home
        return platformdirs.user_cache_path("selfright")
    return None


def _bound(mapped: bool = False) -> int:
    """A mapped file is larger than memory, so by default only the disk bounds it."""
    given = os.environ.get("SELFRIGHT_CACHE_GB") or _DEFAULT_GB
    if mapped and given is _DEFAULT_GB:
        return sys.maxsize
    try:
        bound = float(given) * (1 << 30)
    except ValueError:
        bound = math.nan
    if not 0 <= bound < math.inf:
        raise ConfigError(
            f"SELFRIGHT_CACHE_GB is {given!r}. Set it to a number of GiB, or 0 to keep nothing."
        )
    return int(bound)
