"""The files of the tier on disk: one for each page or state, in a folder of bounded size.

    DIRECTORY/selfright-kv-1-UID/used             the bytes in all the entries, and the lock on them
    DIRECTORY/selfright-kv-1-UID/IDENTITY/KEY     a checksum, then the contents

The 1 is the format's version. Any number of processes may share a folder. Nothing is synced: an
entry that a power cut tears fails its checksum.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from selfright.cache.seals import Bytes, checksum_of

_FORMAT = 1
_SPARE_DISK_BYTES = 1 << 30  # a cache must never be what fills a disk
_BLOCK = 4096
_KEPT_SHARE = 0.9  # of the bound, after an eviction


class Folder:
    """`identity` stands for all but the key that decides an entry's bytes. Methods may block."""

    def __init__(self, directory: Path, identity: str, bound: int) -> None:
        """Raises OSError if the folder cannot be made, or is not this user's alone."""
        self.root = directory / f"selfright-kv-{_FORMAT}-{os.getuid()}"
        self._make_root()
        self._own = self.root / identity
        self._mask = xxhash.xxh3_64_intdigest(identity.encode())  # another's entry then fails
        self._bound = bound
        self._counted = False  # the sum in `used` may be stale when a process starts

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._own / key.hex())

    def touch(self, key: bytes, time_ns: int) -> bool:
        """Whether the entry exists. Those with the earliest times are evicted first."""
        try:
            os.utime(self._own / key.hex(), ns=(time_ns, time_ns))
        except FileNotFoundError:
            return False
        return True

    def read(self, key: bytes, size: int) -> tuple[Bytes, int] | None:
        """The contents and their checksum. A damaged entry is removed."""
        contents = np.empty(size, np.uint8)
        try:
            with open(self._own / key.hex(), "rb") as file:
                checksum = int.from_bytes(file.read(8), "little") ^ self._mask
                if file.readinto(contents.data) == size and checksum_of(key, contents) == checksum:
                    return contents, checksum
        except FileNotFoundError:
            return None
        except OSError:
            pass
        self.remove(key)
        return None

    def write(self, key: bytes, contents: Bytes, checksum: int, time_ns: int) -> None:
        """Raises OSError if there is no room."""
        size = _on_disk(8 + len(contents))
        if size > self._bound:
            raise OSError(errno.EFBIG, f"an entry's {size:,} bytes exceed --kv-offloading-size")
        with self._locked() as counter:
            used = int.from_bytes(os.pread(counter, 8, 0), "little")
            bound = min(self._bound, used + shutil.disk_usage(self.root).free - _SPARE_DISK_BYTES)
            if size > bound:
                raise OSError(errno.ENOSPC, "less than 1 GiB of the disk would be left")
            if used + size > bound or not self._counted:
                used, self._counted = self._evict(bound - size), True
            os.pwrite(counter, (used + size).to_bytes(8, "little"), 0)
            self._own.mkdir(0o700, exist_ok=True)
            partial = self.root / "partial"  # the lock's holder alone writes it
            try:
                with open(partial, "wb", opener=_open_privately) as file:
                    file.write((checksum ^ self._mask).to_bytes(8, "little"))
                    file.write(contents.data)
                os.utime(partial, ns=(time_ns, time_ns))
                partial.replace(self._own / key.hex())
            finally:
                partial.unlink(missing_ok=True)

    def remove(self, key: bytes) -> None:
        with suppress(OSError):
            (self._own / key.hex()).unlink()

    def clear(self) -> None:
        shutil.rmtree(self._own, ignore_errors=True)

    def _make_root(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        status = self.root.lstat()
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        if not is_ours or status.st_mode & 0o77:
            raise PermissionError(f"{self.root} is not a folder that only this user can open")

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._make_root()  # people may delete it at any time
        counter = _open_privately(self.root / "used", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(counter, fcntl.LOCK_EX)
            yield counter
        finally:
            os.close(counter)

    def _evict(self, most: int) -> int:
        """The bytes that are left. If they were over `most`, they are now well under it."""
        entries = []
        for folder in filter(Path.is_dir, self.root.iterdir()):
            with suppress(OSError):
                folder.rmdir()  # if it is empty
            with suppress(FileNotFoundError), os.scandir(folder) as files:
                for file in files:
                    with suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        entries.append((status.st_mtime_ns, _on_disk(status.st_size), file.path))
        used = sum(size for _, size, _ in entries)
        if used > most:
            for _, size, path in sorted(entries):
                if used > most * _KEPT_SHARE:
                    Path(path).unlink(missing_ok=True)
                    used -= size
        return used


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK


def _open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
