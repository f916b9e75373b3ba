"""A flag: one option, as a command line, a YAML file and a keyword all see it."""

from __future__ import annotations

import argparse
import difflib
import json
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from selfright.arguments import llama_cpp, removed
from selfright.arguments.values import Kind, switch
from selfright.protocol.errors import ConfigError


@dataclass(frozen=True)
class Flag:
    name: str  # with underscores
    kind: Kind
    default: Any = None
    help: str | None = None  # None hides it from --help
    short: str | None = None  # another spelling, such as -tp

    def read(self, value: Any) -> Any:
        """The checked value. None stands for the default."""
        if value is None:
            return self.default
        return read_value(spelled(self.name), self.kind, value)

    def add_to(self, parser: argparse._ActionsContainer) -> None:
        """An absent flag parses as None, so that a value from a file can take its place."""
        names = [spelled(self.name), *([self.short] if self.short else [])]
        help = self.help.replace("%", "%%") if self.help else argparse.SUPPRESS
        if self.help and self.default is not False and self.default not in (None, (), [], {}, ""):
            help += "" if "(default" in help else f" (default: {self.default})"
        options: dict[str, Any] = {"metavar": self.kind.metavar}
        if self.kind.arity == "none":
            options = {"action": argparse.BooleanOptionalAction}
        elif self.kind.arity == "many":
            options |= {"action": "extend", "nargs": "+"}
        parser.add_argument(*names, dest=self.name, help=help, **options)


def read_value(name: str, kind: Kind, value: Any) -> Any:
    try:
        return kind.read(value)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        if kind.secret:
            raise ConfigError(f"{name} must be {kind.expected}.") from None
        reason = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        shown = reprlib.Repr()
        shown.maxstring = 120
        raise ConfigError(
            f"{name} must be {kind.expected}; got {shown.repr(value)}{reason}."
        ) from None


def read_variable(
    name: str, kind: Kind, default: Any = None, environment: Mapping[str, str] = os.environ
) -> Any:
    """An environment variable's checked value. One that is empty counts as unset."""
    value = environment.get(name, "").strip()
    return read_value(name, kind, value) if value else default


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_named(key: str, flags: Mapping[str, Flag]) -> tuple[Flag, bool]:
    """The flag that a key names, and whether the key is its no- form."""
    name = key.lstrip("-").replace("-", "_").lower()
    if name in flags:
        return flags[name], False
    positive = flags.get(name.removeprefix("no_"))
    if positive and positive.kind is switch:
        return positive, True
    for flag in flags.values():
        if flag.short and flag.short.lstrip("-").replace("-", "_") == name:
            return flag, False
    raise unknown_option(name, flags)


def unknown_option(name: str, known: Iterable[str], typed: str | None = None) -> ConfigError:
    typed, known = typed or spelled(name), list(known)
    if "max_model_len" in known:  # a command that has an engine
        if ours := llama_cpp.INSTEAD.get(typed):
            return ConfigError(f"{typed} is llama.cpp's option. In its place, use {ours}.")
        if ours := removed.INSTEAD.get(name.partition(".")[0].removeprefix("no_")):
            return ConfigError(f"{typed} is gone, as it is from vLLM. In its place, use {ours}.")
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    advice = f"Did you mean {spelled(nearest[0])}?" if nearest else "--help lists the options."
    return ConfigError(f"There is no option {typed}. {advice}")
