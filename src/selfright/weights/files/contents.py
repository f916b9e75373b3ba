"""A digest of every byte of the weights, which tells an identical copy from a changed model."""

from __future__ import annotations

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from threading import Event
from typing import Any

_CHUNK_BYTES = 4 * 2**20
# By the files' identities, so that a model that is loaded again, or wakes, is not hashed again.
_known: deque[tuple[object, str]] = deque(maxlen=64)


def modification_times(files: Iterable[Path]) -> dict[str, int]:
    return {str(file): file.stat().st_mtime_ns for file in files}


def content_digest(
    files: Mapping[str, int], config: dict[str, Any], stop: Event | None = None
) -> str | None:
    """`files` maps paths to modification times. None if a file has changed since, or on `stop`."""
    digest = hashlib.sha256(json.dumps(config, default=str).encode())
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    try:
        identity = digest.digest(), tuple((path, at, _stamp(path)) for path, at in files.items())
        if known := dict(_known.copy()).get(identity):
            return known
        for path, modified in files.items():
            digest.update(os.fsencode(Path(path).name))
            with open(path, "rb", buffering=0) as file:
                while size := file.readinto(chunk):
                    if stop and stop.is_set():
                        return None
                    digest.update(chunk[:size])
                if os.fstat(file.fileno()).st_mtime_ns != modified:
                    return None
    except OSError:
        return None
    _known.append((identity, digest.hexdigest()))
    return digest.hexdigest()


def _stamp(path: str) -> tuple[int, ...]:
    """Any write changes it, even one after which the modification time is set back."""
    found = os.stat(path)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
