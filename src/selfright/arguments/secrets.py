"""Keys and tokens among the options: they must be real ones, and are never shown."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from selfright.arguments import values
from selfright.arguments.flags import read_variable

_OPTION = re.compile(rb"--(api[-_]key|hf[-_]token)(=|$)")
# What shells, Windows, Kubernetes and templates leave behind when they do not fill a value in.
_UNFILLED = re.compile(
    r"""\A["'\s]*(\$[a-z_]\w*|%\w+%|<no value>|none|null|undefined|false)?["'\s]*\Z"""
    r"|\$\{\w.*\}|\$\(\w.*\)|\{\{.*\}\}",
    re.IGNORECASE,
)


def _read_keys(given: Any) -> list[str]:
    keys = [] if isinstance(given, Mapping) else values.texts.read(given)
    if not keys or any(_UNFILLED.search(key) for key in keys):
        raise ValueError
    return [key.strip() for key in keys]


keys = values.Kind(
    _read_keys,
    "a key, but it is blank, a word such as null, or a variable that nothing has filled in. Give "
    "the key itself, or leave the setting out to go without one",
    "KEY",
    "many",
    secret=True,
)
_any_keys = replace(values.texts, secret=True)
token = values.Kind(values.anything.read, "a token", "TOKEN", secret=True)


def clients_key(given: str | None) -> str | None:
    """What a client sends: its --api-key, or else the first key of VLLM_API_KEY."""
    if given is None:
        given = next(iter(read_variable("VLLM_API_KEY", _any_keys, [])), "")
    return given.strip() or None


def hide_from_process_list() -> None:
    """Overwrites the secrets in the command line that `ps` reads. Python has its own copy."""
    words = [os.fsencode(word) for word in sys.orig_argv]
    hidden, left = [], 0
    for word in words:
        if option := _OPTION.match(word):
            hidden.append(option[0].ljust(len(word), b"*"))
            left = 0 if option[2] else len(words) if word.startswith(b"--api") else 1
        elif left and not word.startswith(b"-"):
            hidden.append(b"*" * len(word))
            left -= 1
        else:
            hidden.append(word)
            left = 0
    if hidden == words:
        return
    import ctypes

    line = b"\0".join(words)
    with suppress(ValueError):  # not Linux's C library
        start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value
        if start and ctypes.string_at(start, len(line)) == line:
            ctypes.memmove(start, b"\0".join(hidden), len(line))
