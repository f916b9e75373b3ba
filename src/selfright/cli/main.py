"""The `selfright` command. Only the module of the chosen command is imported."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from selfright import __version__
from selfright.arguments.secrets import hide_from_process_list
from selfright.protocol.errors import SelfrightError
from selfright.system import streams

_COMMANDS = {
    "serve": "serve a model over the OpenAI and Anthropic APIs",
    "chat": "talk to a model, here or on a running server",
    "complete": "continue a text, or fill in its middle",
    "transcribe": "write what is said in a recording, as text or subtitles",
    "doctor": "check this host, and whether a model fits it, without loading anything",
    "run": "run a program written for vLLM, with Selfright in its place",
    "map": "add a model's replies or embeddings to a table",
    "run-batch": "answer the requests in an OpenAI batch file",
    "bench": "measure latency, throughput or a server",
    "pull": "download a model, or update it",
    "list": "show the models on this disk, and their sizes",
    "rm": "delete a model from this disk",
    "completion": "print a shell's script for completing these commands",
}
_USAGE = "\n".join(
    [
        "usage: selfright COMMAND [options]\n",
        *(f"  {name:12}{purpose}" for name, purpose in _COMMANDS.items()),
        "\n`selfright COMMAND --help` lists a command's options.",
    ]
)
_EXIT_SECONDS = 1.0


def main(argv: Sequence[str] | None = None) -> int:
    """With no `argv`, the process is the command's own."""
    if argv is not None:
        return _dispatch(argv)
    if "_ARGCOMPLETE" in os.environ:
        from selfright.cli.completion import answer_shell

        return answer_shell(_COMMANDS, _dispatch)
    serving = sys.argv[1:2] == ["serve"]
    streams.take_over(stdout_is_a_log=serving)
    hide_from_process_list()
    status = _dispatch(sys.argv[1:])
    if serving:
        from selfright.system.exiting import exit_within

        exit_within(_EXIT_SECONDS, status)  # Python would wait for threads that are still at work
    return status


def _dispatch(argv: Sequence[str]) -> int:
    name, *rest = argv or ["--help"]
    if name in ("-h", "--help", "help"):
        return run(lambda _: print(_USAGE), rest)
    if name in ("-v", "--version"):
        return run(lambda _: print(__version__), rest)
    if name in _COMMANDS:
        module = f"selfright.cli.{name.replace('-', '_')}"
        return run(lambda words: import_module(module).main(words), rest)
    print(f"{_USAGE}\n\nselfright: there is no command {name!r}.", file=sys.stderr)
    return 2


def run(command: Callable[[list[str]], int | None], argv: Sequence[str]) -> int:
    """A command's exit status. A SelfrightError ends as its message, with no traceback."""
    from selfright.system import log

    try:
        log.configure()
        status = command(list(argv)) or 0
        sys.stdout.flush()
        return status
    except SelfrightError as error:
        sys.stdout.flush()
        print(f"selfright: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader left, as `head` does
        _discard_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _discard_stdout()
        target = error.filename or "The output"
        print(f"selfright: error: {target} cannot be written: {error.strerror}.", file=sys.stderr)
        return 1


def _discard_stdout() -> None:
    """Else Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
