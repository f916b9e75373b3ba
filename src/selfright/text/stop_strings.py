"""Finds any of many stop strings in a growing text, in time linear in the text."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Prefix:
    """The first `length` characters that the sorted stop strings [low, high) share."""

    low: int
    high: int
    length: int
    fallback: Prefix | None  # its longest proper suffix that also begins a stop string
    match: str | None  # of the stop strings that it ends with, the first listed
    longer: dict[str, Prefix] = field(default_factory=dict)


class StopStrings:
    """An Aho-Corasick automaton whose states are made only when a text reaches them.

    Megabytes of stop strings therefore cost one sort. The choices of a request may share one.
    """

    def __init__(self, stops: Iterable[str] | None) -> None:
        self._places = {stop: place for place, stop in enumerate(dict.fromkeys(stops or ()))}
        self._stops = sorted(self._places)
        self._initials = {stop[0] for stop in self._stops}
        self._mentioned: dict[str, bool] = {}
        self.start = Prefix(0, len(self._stops), 0, None, None)

    def __bool__(self) -> bool:
        return bool(self._stops)

    def mentions(self, special_token: str) -> bool:
        """Whether some stop string holds the whole of it."""
        if special_token not in self._mentioned:
            self._mentioned[special_token] = any(special_token in stop for stop in self._stops)
        return self._mentioned[special_token]

    def advance(self, state: Prefix, character: str) -> Prefix:
        """The longest beginning of a stop string that the text ends with, one character later."""
        if state is self.start and character not in self._initials:
            return state
        unbuilt = []
        prefix: Prefix | None = state
        while prefix is not None and character not in prefix.longer:
            low, high = self._continuing(prefix, character)
            if low < high:
                unbuilt.append((prefix, low, high))
            prefix = prefix.fallback
        state = self.start if prefix is None else prefix.longer[character]
        for prefix, low, high in reversed(unbuilt):  # shortest first: each is the next's fallback
            length = prefix.length + 1
            match, shortest = state.match, self._stops[low]
            if len(shortest) == length:
                match = min(shortest, match or shortest, key=self._places.__getitem__)
            state = prefix.longer[character] = Prefix(low, high, length, state, match)
        return state

    def _continuing(self, prefix: Prefix, character: str) -> tuple[int, int]:
        def following(stop: str) -> str:
            return stop[prefix.length : prefix.length + 1]

        low = bisect_left(self._stops, character, prefix.low, prefix.high, key=following)
        return low, bisect_right(self._stops, character, low, prefix.high, key=following)
