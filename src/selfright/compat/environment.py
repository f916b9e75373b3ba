"""The environment in which `vllm`, as a module, a command and a version, means Selfright."""

from __future__ import annotations

import hashlib
import importlib
import os
import shlex
import sys
import sysconfig
import tempfile
from pathlib import Path

import platformdirs

from selfright.compat import VLLM_VERSION, paths, site_hook
from selfright.protocol.errors import ConfigError


def as_vllm() -> None:
    """From now on `import vllm` gives Selfright, in this process and in those that it starts."""
    loaded = sys.modules.get("vllm")
    if loaded is not None and getattr(loaded, "__file__", None) != paths.__file__:
        raise ConfigError(
            "vLLM itself has already been imported. Restart Python, or the notebook's kernel, and "
            "call selfright.as_vllm() before anything imports vllm."
        )
    folder = _folder()
    os.environ.update(_variables(folder))
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))  # for importlib.metadata
    site_hook.install()
    importlib.invalidate_caches()


def vllm_environment() -> dict[str, str]:
    return os.environ | _variables(_folder())


def _variables(folder: Path) -> dict[str, str]:
    def entries(name: str, default: str = "") -> list[str]:
        value = os.environ.get(name, default)
        return value.split(os.pathsep) if value else []

    commands = entries("PATH", os.defpath)
    if (scripts := sysconfig.get_path("scripts")) not in commands:  # an environment not activated
        commands.insert(0, scripts)
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(folder), *entries("PYTHONPATH")])),
        "PATH": os.pathsep.join(dict.fromkeys([str(folder / "bin"), *commands])),
    }


def _files() -> dict[str, str]:
    metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}\nSummary: Selfright\n"
    return {
        "sitecustomize.py": Path(site_hook.__file__).read_text(),
        f"vllm-{VLLM_VERSION}.dist-info/METADATA": metadata,  # libraries branch on the version
        "bin/vllm": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m selfright "$@"\n',
    }


def _folder() -> Path:
    """Named after its contents, so that releases and environments can share one cache."""
    files = _files()
    advice = "Set SELFRIGHT_CACHE_DIR to a folder that can be written."
    try:
        cache = os.environ.get("SELFRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("selfright")
    except RuntimeError:
        raise ConfigError(f"This user has no home, and so no cache. {advice}") from None
    digest = hashlib.sha256(ascii(files).encode()).hexdigest()[:16]
    folder = Path(os.path.expanduser(cache), "as-vllm", digest).absolute()
    if os.pathsep in str(folder):
        raise ConfigError(f"{folder} cannot go on PYTHONPATH: it has a {os.pathsep!r}. {advice}")
    try:
        for name, text in files.items():
            _keep(folder / name, os.fsencode(text))
    except OSError as error:
        raise ConfigError(
            f"The files that stand in for vllm cannot be written to {folder}: {error.strerror}. "
            f"{advice}"
        ) from None
    return folder


def _keep(file: Path, content: bytes) -> None:
    """Atomic, since another program may be starting from the same folder."""
    if file.is_file() and file.read_bytes() == content:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
        partial.write(content)
    os.chmod(partial.name, 0o755 if content.startswith(b"#!") else 0o644)
    os.replace(partial.name, file)
