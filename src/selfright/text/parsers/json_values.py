"""Copies a value that a model is still writing, as strict JSON.

It takes what a model plainly meant: Python's quotes and constants, bare keys, a comma too many or
too few, raw newlines, a lone backslash, and brackets left open at the end of the call.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from selfright.text.markers import TOOL_CALL_END
from selfright.text.parsers.reader import MalformedError, Reader, Reading

Write = Callable[[str], object]
Marks = Mapping[str, str]  # what opens and closes a string that has no escapes

NO_MARKS: Marks = {}
QUOTES = ('"', "'")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX_DIGITS = tuple("0123456789abcdefABCDEF")
_STRING_OR_SIGN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*("?)|[\[\]{}]')
_MAX_DEPTH = 128


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return to_json(text)[1:-1]


def copy_value(
    reader: Reader, write: Write, before: str = "", marks: Marks = NO_MARKS, depth: int = 0
) -> Reading[None]:
    """`before` goes out with the first piece, which waits for a string or a whole scalar."""
    yield from reader.spaces()
    if mark := (yield from reader.accept(*marks)):
        write(before + '"')
        yield from reader.pass_on((marks[mark],), lambda text: write(escaped(text)))
        yield from reader.expect(marks[mark])
        write('"')
    elif quote := (yield from reader.accept(*QUOTES)):
        write(before + '"')
        yield from _copy_string(reader, quote, write)
        write('"')
    elif (yield from reader.peek(*_CLOSERS)):
        write((yield from copy_members(reader, write, before, marks, depth)))
    else:
        write(before + _scalar((yield from reader.run(_WORD))))


def copy_members(
    reader: Reader, write: Write, before: str = "", marks: Marks = NO_MARKS, depth: int = 0
) -> Reading[str]:
    """Copies an object or a list, but for its last piece, which it gives back."""
    opener = yield from reader.expect(*_CLOSERS)
    if depth >= _MAX_DEPTH:
        raise MalformedError
    start, end = "{}" if opener == "{" else "[]"
    unsent, separator = before + start, ""
    while (yield from has_member(reader, _CLOSERS[opener], bool(separator))):
        label = f"{to_json((yield from read_key(reader, marks)))}: " if opener == "{" else ""
        yield from copy_value(reader, write, unsent + separator + label, marks, depth + 1)
        unsent, separator = "", ", "
    return unsent + end


def has_member(reader: Reader, closer: str, after_member: bool) -> Reading[bool]:
    """Reads up to the next member, or else the closing bracket."""
    yield from reader.spaces()
    if after_member:
        if (yield from reader.peek(TOOL_CALL_END)) or (yield from reader.model_ended()):
            return False
        yield from reader.accept(",")
        yield from reader.spaces()
    return not (yield from reader.accept(closer))


def read_key(reader: Reader, marks: Marks = NO_MARKS) -> Reading[str]:
    """Reads a member's name and its colon."""
    if (yield from reader.peek(*marks, *QUOTES)):
        key: str = yield from read_value(reader, marks)
    # Formats with marks of their own write every key bare, whatever it holds.
    elif not (key := (yield from reader.run(_BARE_KEY if marks else _WORD)).strip()):
        raise MalformedError
    yield from reader.expect(":")
    return key


def read_value(reader: Reader, marks: Marks = NO_MARKS) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(reader, pieces.append, marks=marks)
    return json.loads("".join(pieces))


def closed(unfinished: str, with_open_string: bool) -> str:
    """The object that some first pieces of a copy begin. A last, open string may be left out."""
    closers: list[str] = []
    end, depth, is_key = 0, 0, False  # of the text that is whole without that string
    for token in _STRING_OR_SIGN.finditer(unfinished):
        if token[0] in "{[":
            closers.append(_CLOSERS[token[0]])
        elif token[0] in "}]":
            closers.pop()
        elif not token[1]:
            if with_open_string:
                return unfinished + '"' + "".join(reversed(closers))
            whole = unfinished[: end if is_key else token.start()].removesuffix(", ")
            return whole + "".join(reversed(closers[:depth] if is_key else closers))
        is_key = unfinished.startswith(': "', token.end())
        end, depth = token.start(), len(closers)
    return unfinished + "".join(reversed(closers))


def recover_object(text: str) -> dict[str, Any] | None:
    """What a faulty or cut-off object says. None if some of the text would be lost."""
    reader = Reader()
    pieces: list[str] = []
    reader.feed(text.strip())
    reader.end()
    with suppress(MalformedError):
        next(copy_value(reader, pieces.append), None)
    if reader.unread or not pieces or not pieces[0].startswith("{"):
        return None
    return dict(json.loads(closed("".join(pieces), with_open_string=True)))


def _scalar(word: str) -> str:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise MalformedError
    return word


def _copy_string(reader: Reader, quote: str, write: Write) -> Reading[None]:
    """From after its first quote."""
    if (yield from reader.accept(quote * 2)):
        quote *= 3
    while True:
        yield from reader.pass_on((quote, "\\"), lambda text: write(escaped(text)))
        if (yield from reader.expect(quote, "\\")) == quote:
            return
        write((yield from _escape(reader)))


def _escape(reader: Reader) -> Reading[str]:
    """From after a backslash. One that begins no escape is itself, as in a pattern or a path."""
    letter = yield from reader.character()
    digits, length = "", {"u": 4, "x": 2}.get(letter, 0)
    while len(digits) < length and (digit := (yield from reader.accept(*_HEX_DIGITS))):
        digits += digit
    if length and len(digits) == length:
        return f"\\u{digits:0>4}"
    if letter in '"\\/bfnrt':
        return "\\" + letter
    return letter if letter == "'" else escaped(f"\\{letter}{digits}")
