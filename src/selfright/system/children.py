"""How one of our modules is run in a child process: it finds the code that we find, and no more."""

from __future__ import annotations

import os
import sys

# As -m, but the working folder stays off the path: it may be a checkpoint's, with Python files.
_RUN_MODULE = (
    ("-P", "-m")
    if sys.version_info >= (3, 11)
    else (
        "-c",
        "import sys; sys.path = [entry for entry in sys.path if entry]; import runpy; "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)",
    )
)


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, *_RUN_MODULE, module, *map(str, arguments)]


def child_environment() -> dict[str, str]:
    """Without the server's key: no child needs it, and a rank's environment may go to a cluster."""
    paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    return inherited | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, paths)))}
