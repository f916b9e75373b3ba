"""Tells quickly whether two hosts hold the same model, whatever times their copies bear."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import weight_files

_SAMPLES = 2048  # over all the files, because a cold network disk takes milliseconds for each
_SAMPLE_BYTES = 4096


def sampled_digest(model: str) -> str | None:
    """Of the config, and the weights' sizes and a spread of their bytes. None if it is missing."""
    path = Path(model)
    if not path.exists():
        return None
    digest = hashlib.sha256()
    with suppress(OSError, CheckpointError):  # a damaged copy then differs from a sound one
        files = [path / "config.json", *weight_files(path)] if path.is_dir() else [path]
        for name in files:
            with name.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(b"%d " % size)
                for offset in range(0, size, max(size * len(files) // _SAMPLES, _SAMPLE_BYTES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
