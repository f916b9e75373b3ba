"""A digest of every byte of the weights, which tells an identical copy from a changed model."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from threading import Event
from typing import Any

_CHUNK_BYTES = 4 * 2**20


def modification_times(files: Iterable[Path]) -> dict[str, int]:
    return {str(file): file.stat().st_mtime_ns for file in files}


def content_digest(
    files: Mapping[str, int], config: dict[str, Any], stop: Event | None = None
) -> str | None:
    """`files` maps paths to modification times. None if a file has changed since, or on `stop`."""
    digest = hashlib.sha256(json.dumps(config, default=str).encode())
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    try:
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
    return digest.hexdigest()
