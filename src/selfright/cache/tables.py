"""The arithmetic of a sequence's page tables, of which some keep only a window of tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from selfright.cache.keys import PageKeys
from selfright.ops.recording import Windows

_MOST_AHEAD = 512  # tokens of a prompt that a step is sure to have a window's pages for


@dataclass(frozen=True)
class Tables:
    page_size: int
    windows: Windows = (None,)
    whole_rows: int = 0  # the most tokens that cannot be split between steps

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, window: int | None, position: int) -> int:
        """That a sequence needs, to go on from the last token of its last full page."""
        if window is None:
            return 0
        return max(position // self.page_size - self.pages(window), 0)

    def held(self, window: int | None, position: int, length: int) -> range:
        """The pages of one table that a sequence of `length` tokens holds at `position`."""
        first, stop = self.first_page(window, position), self.pages(length)
        if window is not None:
            ahead = max(min(window, _MOST_AHEAD), self.whole_rows)
            stop = min(stop, first + self.pages(window) + 1 + self.pages(ahead))
        return range(first, stop)

    def most_pages(self, length: int) -> int:
        """That one sequence needs at once, over all its tables."""
        return sum(len(self.held(window, 0, length)) for window in self.windows)

    def longest_prefix(
        self,
        keys: PageKeys,
        reach: int,
        has_page: Callable[[bytes], bool],
        has_state: Callable[[bytes], bool] | None,
    ) -> tuple[int, int]:
        """Of at most `reach` pages: how many can be gone on from, and how many were seen before.

        The first is fewer where a window's pages are gone, or a state has no snapshot.
        """
        seen = reach
        for table, window in enumerate(self.windows):
            if window is None:
                seen = next((at for at in range(seen) if not has_page(keys.of(at, table))), seen)
        usable = seen
        while usable:
            if has_state and not has_state(keys[usable - 1]):
                usable -= 1
            elif (gap := self._first_gap(keys, usable, has_page)) is not None:
                usable = gap
            else:
                break
        return usable, seen if None in self.windows else usable

    def _first_gap(
        self, keys: PageKeys, pages: int, has_page: Callable[[bytes], bool]
    ) -> int | None:
        for table, window in enumerate(self.windows):
            if window is not None:
                for index in range(self.first_page(window, pages * self.page_size), pages):
                    if not has_page(keys.of(index, table)):
                        return index
        return None
