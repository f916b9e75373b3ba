"""What is installed now, which an upgrade may have made differ from what this process runs."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path

import selfright
from selfright.protocol.errors import UpgradedError


def code_digest() -> str:
    """Of the modules' and kernels' bytes: to install the same build again is no change."""
    digest, suffixes = hashlib.sha256(), tuple(all_suffixes())
    for root in map(Path, selfright.__path__):  # an editable install keeps the kernels apart
        for path in sorted(root.rglob("*")):
            if path.name.endswith(suffixes) and path.parent.name != "__pycache__":
                with suppress(FileNotFoundError):  # an installer is at work
                    digest.update(bytes(path.relative_to(root)) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def check_unchanged(digest: str) -> None:
    if digest != code_digest():
        raise UpgradedError(
            "Selfright's installed files have changed since the engine started, and two "
            "versions must not work together. Reload the server with SIGHUP, or restart"
        )
