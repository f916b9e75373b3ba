"""The compiled module, and the choice among its instruction sets."""

from __future__ import annotations

import importlib
import os
from typing import Any

from selfright.protocol.errors import ConfigError

module: Any = importlib.import_module("selfright.backends.cpu._native")
_ALL_SETS = "`make run` builds one CPU's set, and `make run ISAS=all` or `pip install .` every set."


def supported_isas() -> list[str]:
    """The builds of the kernels that this CPU can run, best first."""
    return list(module.supported_isas())


def choose_isa(settled: str | None = None) -> str:
    supported = supported_isas()
    if not supported:
        raise ConfigError(f"This build has no kernels that this CPU can run. {_ALL_SETS}")
    wanted = settled or os.environ.get("SELFRIGHT_ISA", "").strip().lower() or supported[0]
    if wanted not in supported:
        raise ConfigError(
            f"This CPU cannot run the instruction set {wanted!r}, or this build lacks it. "
            f"Unset SELFRIGHT_ISA, or set it to one of: {', '.join(supported)}. {_ALL_SETS}"
        )
    return wanted


def build_identity() -> str:
    """Changes with every build, since any build may lay weights out differently."""
    status = os.stat(module.__file__)
    return f"{status.st_size}-{status.st_mtime_ns}"
