"""`selfright completion SHELL`, and the answers to that shell's questions.

argcomplete's script runs `selfright` with the unfinished line in its environment. The choices come
from the parser of the command on that line, so there is no second list of flags.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter

from selfright.arguments.parser import ArgumentParser
from selfright.cli import bench
from selfright.weights.hub.cached import cached_models

_SETUP = """bash: eval "$(selfright completion bash)" in ~/.bashrc.
zsh: the same with zsh, in ~/.zshrc, after compinit.
fish: selfright completion fish > ~/.config/fish/completions/selfright.fish"""


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="selfright completion",
        description="Print a script that completes commands, options and stored models.",
        epilog=_SETUP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["selfright"], shell=parser.parse(argv)["shell"]))
    return 0


def answer_shell(commands: Mapping[str, str], dispatch: Callable[[list[str]], int]) -> int:
    """argcomplete ends the process once it has answered."""
    line, point = os.environ["COMP_LINE"], int(os.environ["COMP_POINT"])
    words = argcomplete.split_line(line, point)[3][1:]  # the finished ones, after `selfright`
    if not words:
        _offer(commands)
    command = words[:2] if words[0] == "bench" else words[:1]
    os.environ["_ARGCOMPLETE"] = str(1 + len(command))  # how many words to skip
    if command == ["bench"]:
        _offer(dict.fromkeys(bench.KINDS, ""))
    ArgumentParser.before_parsing = _complete
    return dispatch([*command, "--help"])  # so that one with no parser would still do nothing


def _offer(words: Mapping[str, str]) -> None:
    parser = argparse.ArgumentParser()
    choices = parser.add_subparsers()
    for word, purpose in words.items():
        choices.add_parser(word, help=purpose)
    argcomplete.autocomplete(parser, always_complete_options=False)


def _complete(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        if action.dest in ("model", "model_tag", "models", "tokenizer"):
            action.completer = _models  # type: ignore[attr-defined]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _models(prefix: str, **context: Any) -> list[str]:
    """Paths are offered once no stored model fits."""
    names = [model.name for model in cached_models(None) if model.name.startswith(prefix)]
    return names or list(FilesCompleter()(prefix, **context))
