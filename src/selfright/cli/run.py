"""`selfright run`: a program written for vLLM, unchanged, with Selfright in vLLM's place."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from importlib.machinery import PathFinder

from selfright.compat.environment import vllm_environment
from selfright.protocol.errors import ConfigError

_USAGE = """\
usage: selfright run SCRIPT.py [ARGS]
       selfright run -m MODULE [ARGS]
       selfright run COMMAND [ARGS]

Runs a program in which `import vllm` and the `vllm` command are answered by Selfright, in its
child processes too. All that follows the program's name goes to the program."""


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    words = argv[1:] if argv[:1] == ["--"] else argv
    if words in ([], ["-m"]):
        raise ConfigError(f"Name the program to run.\n\n{_USAGE}")
    environment = vllm_environment()
    command = [*_program(words[0], environment["PATH"]), *words[1:]]
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:  # this process becomes the program: its signals, streams and status need no relaying
        os.execve(command[0], command, environment)
    except OSError as error:
        raise ConfigError(f"{words[0]} cannot be run: {error.strerror}.") from None


def _program(name: str, search_path: str) -> list[str]:
    if name in ("-m", "-c"):
        return [sys.executable, name]
    if name.startswith("-"):
        raise ConfigError(f"There is no option {name}. The program's name comes first.")
    if name in ("python", "python3"):  # the first on PATH may be one without Selfright
        return [sys.executable]
    if name.endswith(".py") and os.path.isfile(name):
        return [sys.executable, name]
    if command := shutil.which(name, path=search_path):
        return [command]
    if os.path.isfile(name):
        return ["/usr/bin/env", "bash", name] if name.endswith(".sh") else [sys.executable, name]
    package = name.partition(".")[0]
    is_module = not name.endswith(".py") and all(map(str.isidentifier, name.split(".")))
    if is_module and (package == "vllm" or PathFinder.find_spec(package, ["", *sys.path])):
        return [sys.executable, "-m", name]
    raise ConfigError(f"{name} is not a file, a command on PATH or a module of {sys.executable}.")
