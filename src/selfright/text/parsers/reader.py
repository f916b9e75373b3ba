"""Reads a text that is still arriving.

Every method that reads is a generator, which yields when it needs more text. A parser is therefore
straight-line code, joined by `yield from`, and cannot tell where the text was cut. Nothing is read
twice, and no more than a marker's length is ever left unread while waiting.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from regex import Match

    from selfright.text.parsers.delimiter import Delimiter

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_SPACES = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:/-]*")
_JSON_PLAIN = re.compile(r"[\s\w,:.+-]*")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_LOOK_BEHIND = 32  # characters that are kept once read, for a pattern's `^` or `\b`


class MalformedError(Exception):
    """The text is not what the format prescribes. What was read of it becomes content."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self.ended_by_model = False  # and not by a limit or a stop string
        self._read: list[str] = []  # since the last take()

    def feed(self, text: str) -> None:
        kept = min(self._at, _LOOK_BEHIND)
        self._text, self._at = self._text[self._at - kept :] + text, kept

    def end(self, by_model: bool = False) -> None:
        self._ended, self.ended_by_model = True, by_model

    @property
    def has_ended(self) -> bool:
        return self._ended

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def put_back(self, text: str) -> None:
        """It is read next."""
        if text:
            self._text, self._at = text + self.unread, 0

    def take(self) -> str:
        """All that was read since the last take."""
        text = "".join(self._read)
        self._read.clear()
        return text

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._at == len(self._text)

    def model_ended(self) -> Reading[bool]:
        return (yield from self.at_end()) and self.ended_by_model

    def peek(self, *options: str) -> Reading[str | None]:
        """Which of these comes next, if any; it stays unread. None may begin another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._at):
                    return option
            if self._ended or not self._may_begin(self._at, options):
                return None
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        """Reads one of these if it comes next."""
        found = yield from self.peek(*options)
        if found is not None:
            self._advance(self._at + len(found))
        return found

    def skip(self, *options: str) -> Reading[bool]:
        """Reads blanks. If one of these follows, or is cut off, all that was read is dropped."""
        yield from self.spaces()
        if not (yield from self.accept(*options)):
            if not (self._ended and self.unread and self._may_begin(self._at, options)):
                return False
            self._advance(len(self._text))
        self.take()
        return True

    def expect(self, *options: str) -> Reading[str]:
        """Reads blanks, and then one of these."""
        yield from self.spaces()
        found = yield from self.accept(*options)
        if found is None:
            raise MalformedError
        return found

    def spaces(self) -> Reading[str]:
        return (yield from self.run(_SPACES))

    def name(self) -> Reading[str]:
        """Reads blanks, and then a tool's or a parameter's name."""
        yield from self.spaces()
        name = yield from self.run(_NAME)
        if not name:
            raise MalformedError
        return name

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads as much as matches. The pattern must be one character class, starred."""
        first = len(self._read)
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            self._advance(match.end())
            if self._at < len(self._text) or self._ended:
                return "".join(self._read[first:])
            yield

    def pass_on(
        self, markers: tuple[str, ...], sink: Callable[[str], object]
    ) -> Reading[str | None]:
        """Hands text to `sink` as it arrives, up to a marker (which stays unread) or the end."""
        longest, initials = max(map(len, markers), default=0), {each[:1] for each in markers}
        while True:
            match = _any_of(markers).search(self._text, self._at) if markers else None
            end = match.start() if match else len(self._text)
            if markers and match is None and not self._ended:
                for at in range(max(self._at, end - longest), end):
                    if self._text[at] in initials and self._may_begin(at, markers):
                        end = at
                        break
            if end > self._at:
                sink(self._advance(end))
            if match or self._ended:
                return match[0] if match else None
            yield

    def peek_match(self, delimiter: Delimiter) -> Reading[Match[str] | None]:
        while not self._ended and delimiter.is_undecided(self._text, self._at):
            yield
        return delimiter.match(self._text, self._at)

    def read_match(self, delimiter: Delimiter) -> Reading[Match[str] | None]:
        """Reads it if it comes next."""
        found = yield from self.peek_match(delimiter)
        if found:
            self._advance(found.end())
        return found

    def read_closing(self, delimiter: Delimiter) -> Reading[bool]:
        """Whether it comes next. It is read, as is a beginning of it with which the text ends."""
        found = yield from self.peek_match(delimiter)
        may_be_cut = self._ended and not (found and self.ended_by_model)
        if may_be_cut and delimiter.is_undecided(self._text, self._at):
            self._advance(len(self._text))
        elif found:
            self._advance(found.end())
        return found is not None

    def pass_to(
        self, delimiter: Delimiter, sink: Callable[[str], object], spare_cut_off: bool = False
    ) -> Reading[bool]:
        """As `pass_on`. With `spare_cut_off`, a beginning of it that ends the text stays unread."""
        while True:
            found, end = delimiter.search(self._text, self._at), len(self._text)
            if not self._ended or (spare_cut_off and not found):
                end = delimiter.first_undecided(self._text, self._at)
            is_found = found is not None and found.start() < end
            if (end := min(end, found.start()) if found else end) > self._at:
                sink(self._advance(end))
            if is_found or self._ended:
                return is_found
            yield

    def until(self, marker: str) -> Reading[str]:
        """Reads up to and with the marker, and gives the text before it."""
        pieces: list[str] = []
        yield from self.pass_on((marker,), pieces.append)
        yield from self.expect(marker)
        return "".join(pieces)

    def string(self, quote: str) -> Reading[None]:
        """Reads the rest of a string whose opening quote, of one character or three, was read."""
        while True:
            yield from self.run(_IN_STRING[quote[0]])
            if (yield from self.accept(quote)):
                return
            if (yield from self.character()) == "\\":
                yield from self.character()

    def character(self) -> Reading[str]:
        if (yield from self.at_end()):
            raise MalformedError
        return self._advance(self._at + 1)

    def captured(self, reading: Reading[Any]) -> Reading[str]:
        """The text that `reading` reads."""
        first = len(self._read)
        yield from reading
        return "".join(self._read[first:])

    def json_object(self) -> Reading[dict[str, Any]]:
        """Reads blanks, and then a JSON object. Markers inside its strings are only text."""
        text = yield from self.captured(self._brackets())
        try:
            # Models often leave raw newlines in a string. What they mean is plain.
            return dict(json.loads(text.lstrip(), strict=False))
        except (ValueError, RecursionError):
            raise MalformedError from None

    def _brackets(self) -> Reading[None]:
        yield from self.expect("{")
        depth = 1
        while depth:
            yield from self.run(_JSON_PLAIN)
            found = yield from self.expect('"', "{", "}", "[", "]")
            if found == '"':
                yield from self.string(found)
            else:
                depth += 1 if found in "{[" else -1

    def _advance(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        self._read.append(text)
        return text

    def _may_begin(self, at: int, options: tuple[str, ...]) -> bool:
        """Whether the text from `at` is a proper beginning of an option."""
        left = len(self._text) - at
        return any(left < len(o) and o.startswith(self._text[at:]) for o in options)


def read_whole(text: str, read: Callable[[Reader], Reading[_Result]]) -> _Result:
    """What `read` gives for a text that has ended. It must read all of it."""
    reader = Reader()
    reader.feed(text.strip())
    reader.end(by_model=True)
    try:
        next(read(reader))
    except StopIteration as done:
        if not reader.unread:
            result: _Result = done.value
            return result
    raise MalformedError


@lru_cache(maxsize=64)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
