"""The kinds of value that an option can take.

A kind reads both the text of a command line and the Python value of a keyword, and leaves its own
results unchanged. It raises ValueError or TypeError for anything else.
"""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal


@dataclass(frozen=True)
class Kind:
    read: Callable[[Any], Any]
    expected: str  # a phrase to follow "must be"
    metavar: str
    arity: Literal["none", "one", "many"] = "one"  # words after the flag on a command line
    # No message quotes it, and a file that leaves it blank has not left it out.
    secret: bool = False

    def between(self, low: float, high: float = math.inf) -> Kind:
        def read(value: Any) -> Any:
            result = self.read(value)
            if not low <= result <= high:
                raise ValueError
            return result

        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        return Kind(read, f"{self.expected}, {bounds}", self.metavar)

    def or_words(self, **meanings: Any) -> Kind:
        """This kind, or one of some words that stand for values."""

        def read(value: Any) -> Any:
            return meanings[value] if value in list(meanings) else self.read(value)

        return Kind(read, f"{self.expected}, or {' or '.join(meanings)}", self.metavar)


def choice(*options: str) -> Kind:
    def read(value: Any) -> str:
        word = _text(value).strip().lower()
        if word not in options:
            raise ValueError
        return word

    return Kind(read, f"one of {', '.join(options)}", "{" + ",".join(options) + "}")


def _text(value: Any) -> str:
    result = os.fspath(value)
    if not isinstance(result, str):
        raise TypeError
    return result


def _path(value: Any) -> str:
    """A shell expands the tilde, but nothing does in a file or a keyword."""
    result = _text(value)
    return os.path.expanduser(result) if result.startswith("~") else result


def _texts(value: Any) -> list[str]:
    """One text or several. vLLM takes some of its lists as a JSON array, so that is read too."""
    items = [value] if isinstance(value, str | os.PathLike) else list(value)
    if len(items) == 1 and re.match(r'\s*\[\s*["\]]', _text(items[0])):
        items = json.loads(_text(items[0]))
    return [_text(item) for item in items]


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(result := float(value)):
        raise ValueError
    return result


def _integer(value: Any) -> int:
    if isinstance(value, str):
        return int(value)
    if isinstance(value, bool):
        raise TypeError
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def _size(value: Any) -> int:
    """As in vLLM, 16k is 16,000 and 16K is 16,384. GB and GiB mean what they do elsewhere."""
    if not isinstance(value, str):
        return _integer(value)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?([kmgtKMGT])(B|iB?)?\s*", value)
    if not match:
        return int(value)
    amount, prefix, unit = match.groups()
    binary = prefix.isupper() if unit is None else unit != "B"
    return int(Decimal(amount) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError
    return word in ("true", "yes", "on", "1")


def _json_object(value: Any) -> dict[str, Any]:
    # A keyword's value goes through JSON too: it has to cross to the worker.
    source = value if isinstance(value, str) else json.dumps(value)
    result = json.loads(source)
    if not isinstance(result, Mapping):
        raise TypeError
    return dict(result)


text = Kind(_text, "text", "TEXT")
path = Kind(_path, "a name or a path", "PATH")
texts = Kind(_texts, "text, or a list of texts", "TEXT", "many")
number = Kind(_number, "a number", "X")
integer = Kind(_integer, "an integer", "N")
size = Kind(_size, "an integer such as 4096, 16k or 128K", "N")
switch = Kind(_switch, "true or false", "", "none")
json_object = Kind(_json_object, "a JSON object", "JSON")
anything = Kind(lambda value: value, "anything", "VALUE")
several = Kind(lambda value: value, "anything", "VALUE", "many")
