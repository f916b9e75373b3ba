"""A pattern that marks a place in a text that is still arriving."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from selfright.protocol.errors import RequestError

if TYPE_CHECKING:
    from regex import Match

_Found = TypeVar("_Found")

NEVER = "(*FAIL)"
_MOST_HELD = 1024  # characters: a longer delimiter is not waited for
_MOST_REPEATS = 10_000  # compiling spells out each counted repeat
_SECONDS = 1.0  # for one search: a checkpoint may have written the pattern
_COUNT = re.compile(r"(?<!\\)\{(\d{1,9})")
_OPTIONAL = re.compile(r"\\[nsw][*?]|\(\?:(?:\\.|[^()\\])*\)[*?]|(\\.)")
_FIRST_CHOICE = re.compile(r"\(\?:((?:\\.|[^()|\\])*)(?:\\.|[^()\\])*\)|\|.*|(\\.)", re.S)


class Delimiter:
    """In the dialect of the `regex` package, as transformers reads it. It is never empty."""

    def __init__(self, pattern: str) -> None:
        import regex

        if math.prod(max(int(count), 1) for count in _COUNT.findall(pattern)) > _MOST_REPEATS:
            raise ValueError(f"the pattern {pattern[:80]!r} repeats over {_MOST_REPEATS} times")
        self.pattern = pattern
        try:
            self._whole = regex.compile(pattern, regex.DOTALL)
            # It never matches. It is a partial match just where matching looked at the text's end.
            self._undecided = regex.compile(f"(?>{pattern}){NEVER}", regex.DOTALL)
        except (regex.error, RecursionError) as error:
            raise ValueError(f"the pattern {pattern[:80]!r} is invalid: {error}") from None
        self.groups = frozenset(self._whole.groupindex)

    def match(self, text: str, at: int = 0) -> Match[str] | None:
        found = self._timed(self._whole.match, text, at)
        return found if found and found[0] else None

    def search(self, text: str, at: int = 0) -> Match[str] | None:
        while at < len(text) and (found := self._timed(self._whole.search, text, at)):
            if found[0]:
                return found
            at = found.end() + 1
        return None

    def all_in(self, text: str) -> list[Match[str]]:
        matches: list[Match[str]] = []
        while found := self.search(text, matches[-1].end() if matches else 0):
            matches.append(found)
        return matches

    def is_undecided(self, text: str, at: int) -> bool:
        """Whether more text could change what matches here."""
        is_near = len(text) - at <= _MOST_HELD
        return is_near and self._timed(self._undecided.match, text, at, partial=True) is not None

    def first_undecided(self, text: str, at: int) -> int:
        at = max(at, len(text) - _MOST_HELD)
        found = self._timed(self._undecided.search, text, at, partial=True)
        return found.start() if found else len(text)

    def _timed(self, method: Callable[..., _Found], text: str, at: int, **options: Any) -> _Found:
        try:
            return method(text, at, timeout=_SECONDS, **options)
        except TimeoutError:
            raise RequestError(
                f"The pattern {self.pattern[:80]!r} of this model's response template took over "
                f"{_SECONDS:g} s on the reply. Name a parser with --tool-call-parser.",
                "model",
            ) from None


@lru_cache(maxsize=256)
def any_of(*patterns: str) -> Delimiter:
    return Delimiter("|".join(f"(?:{pattern})" for pattern in patterns))


def literally(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def unescaped(pattern: str) -> str:
    return re.sub(r"\\(.)", lambda found: found[1].replace("n", "\n"), pattern, flags=re.S)


def plain_text(pattern: str) -> str | None:
    """A text that the pattern matches: its first choices, without its optional parts."""
    text = _OPTIONAL.sub(lambda found: found[1] or "", pattern)
    text = unescaped(_FIRST_CHOICE.sub(lambda found: found[1] or found[2] or "", text))
    found = any_of(pattern).match(text)
    return text if found and found[0] == text else None
