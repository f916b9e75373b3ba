"""Finds where a sequence's latest tokens have occurred before, and how far to trust that."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

_CODE_POINTS = 0x110000
_HISTORY_GRAM = 4
_HISTORY_TOKENS = 1 << 15  # in each of two generations

# Kinds of match, by their least length, and the chance that one goes on before any evidence.
_LENGTHS = (1, 2, 3, 4, 6, 8, 16)
_PRIOR = (0.15, 0.35, 0.5, 0.65, 0.75, 0.85, 0.93, 0.6)
_RESUMED = len(_LENGTHS)  # the last kind: a good match broke, perhaps on one replaced token
_GOOD_LENGTH = 6
_TRUSTED_LENGTH = 8  # no better match is looked for; a resumed match counts as this long
_PRIOR_WEIGHT = 3.0
_DECAY = 0.95


def _as_text(tokens: list[int]) -> str:
    """A character a token, so that str.rfind does the search. A collision is just a bad guess."""
    return "".join([chr(token % _CODE_POINTS) for token in tokens])


class OutputHistory:
    """Recent outputs of other sequences, kept apart by cache salt as the prefix cache is."""

    def __init__(self) -> None:
        self._newer: dict[int, tuple[list[int], int]] = {}
        self._older: dict[int, tuple[list[int], int]] = {}
        self._tokens = 0

    def add(self, output: list[int], salt: str | None) -> None:
        output = output[-_HISTORY_TOKENS // 8 :]
        if self._tokens + len(output) > _HISTORY_TOKENS:
            self._older, self._newer, self._tokens = self._newer, {}, 0
        self._tokens += len(output)
        for end in range(_HISTORY_GRAM, len(output)):
            self._newer[hash((salt, *output[end - _HISTORY_GRAM : end]))] = output, end

    def find(self, tokens: list[int], salt: str | None) -> tuple[list[int], int] | None:
        """An output, and the place in it that follows the same last few tokens."""
        key = hash((salt, *tokens[-_HISTORY_GRAM:]))
        return self._newer.get(key) or self._older.get(key)


class MatchTracker:
    """Follows one sequence along its best match, searching only when that match breaks.

    It notes whether each match went on, whether or not a draft was run: so it learns what would
    have paid at no cost.
    """

    def __init__(
        self,
        tokens: list[int],
        shortest: int,
        longest: int,
        history: OutputHistory | None = None,
        salt: str | None = None,
    ) -> None:
        self._tokens = tokens  # the sequence's own list
        self._text = ""
        self._shortest, self._longest = shortest, longest
        self._history, self._salt = history, salt
        self._seen = 0
        # `_source[_cursor]` is the guess, on the strength of `_length` tokens; 0 is no match.
        self._source = tokens
        self._cursor = self._length = 0
        self._resuming = False
        self._hits = [chance * _PRIOR_WEIGHT for chance in _PRIOR]
        self._trials = [_PRIOR_WEIGHT] * len(_PRIOR)

    def catch_up(self) -> None:
        tokens = self._tokens
        while self._length and self._seen < len(tokens):
            hit = self._source[self._cursor] == tokens[self._seen]
            self._note(hit)
            self._seen += 1
            self._cursor += 1
            if self._cursor == len(self._source):
                self._length, self._resuming = 0, False
            elif hit:
                self._length, self._resuming = self._length + 1, False
            else:
                self._resuming = self._length >= _GOOD_LENGTH and not self._resuming
                self._length = _TRUSTED_LENGTH if self._resuming else 0
        self._seen = len(tokens)
        if self._length < _TRUSTED_LENGTH:
            self._search()

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Each next token, with the chance that it and all before it are right."""
        if not self._length:
            return
        # A match in the sequence itself may run into its own guesses: a repetition.
        period = len(self._source) - self._cursor
        chance = 1.0
        for ahead in range(most if self._source is self._tokens else min(most, period)):
            kind = self._kind(ahead)
            chance *= self._hits[kind] / self._trials[kind]
            yield self._source[self._cursor + ahead % period], chance

    def _kind(self, ahead: int) -> int:
        if self._resuming and not ahead:
            return _RESUMED
        return bisect_right(_LENGTHS, self._length + ahead) - 1

    def _note(self, hit: bool) -> None:
        kind = self._kind(0)
        # The prior keeps its weight while the evidence fades.
        fading = (1 - _DECAY) * _PRIOR_WEIGHT
        self._hits[kind] = self._hits[kind] * _DECAY + fading * _PRIOR[kind] + hit
        self._trials[kind] = self._trials[kind] * _DECAY + fading + 1

    def _search(self) -> None:
        """Takes the longest match, and of those the latest."""
        text = self._text = self._text + _as_text(self._tokens[len(self._text) :])
        end = len(text) - 1
        while (wanted := max(self._length + 1, self._shortest)) <= min(self._longest, end):
            start = text.rfind(text[-wanted:], 0, end)
            if start < 0:
                break
            self._source, self._cursor = self._tokens, start + wanted
            self._length = max(self._common(self._tokens, self._cursor), wanted)
            end = self._cursor
        if self._history and (found := self._history.find(self._tokens, self._salt)):
            length = self._common(*found)
            if length > self._length and length >= self._shortest:
                (self._source, self._cursor), self._length = found, length

    def _common(self, source: list[int], cursor: int) -> int:
        tokens, length = self._tokens, 0
        most = min(cursor, len(tokens), self._longest)
        while length < most and source[cursor - length - 1] == tokens[-length - 1]:
            length += 1
        return length
