"""A stand-in for a GGUF file that is still on a hub: its settings, and holes for its weights."""

from __future__ import annotations

import os
from pathlib import Path

from selfright.protocol.errors import CheckpointError
from selfright.weights.gguf.config import ROPE_TENSORS
from selfright.weights.gguf.file import read_gguf
from selfright.weights.hub.downloads import Remote

_HEADER_BYTES = (1 << 20, 8 << 20, 16 << 20, 64 << 20)  # a vocabulary takes some megabytes


def write_preview(remote: Remote, name: str, path: Path) -> bool:
    """False if the hub cannot send parts of it, or its header cannot be read."""
    size, head = remote.size([name]), b""
    for length in _HEADER_BYTES:
        part = len(head) < size and remote.read_range(name, len(head), min(length, size))
        if not part:
            return False
        path.write_bytes(head := head + part)
        try:
            read_gguf(path)
            break
        except CheckpointError:
            continue
    else:
        return False
    os.truncate(path, size)
    for tensor in read_gguf(path).tensors():
        stop = tensor.offset + tensor.rows * tensor.row_bytes
        if tensor.name in ROPE_TENSORS and stop > len(head):
            if not (values := remote.read_range(name, tensor.offset, stop)):
                return False
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), values, tensor.offset)
    return True
