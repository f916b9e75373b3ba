"""Tells, as a reply's text arrives, how much of its end belongs to the answer."""

from __future__ import annotations

from selfright.sampling_params import ThoughtMarkers


class ThoughtTracker:
    """Blanks after a thought are the format's, and no part of the answer either."""

    def __init__(self, markers: ThoughtMarkers) -> None:
        self.end = markers.ends[0]
        self._start = markers.start
        self._inside = bool(markers.begun)
        self._opening: str | None = None if self._inside else ""  # while it may yet be `start`
        self._tail = ""
        self._answered = 0

    def add(self, text: str) -> int:
        """The answer's length so far."""
        if self._opening is not None:
            self._opening = (self._opening + text).lstrip()
            self._inside = self._opening.startswith(self._start)
            if self._inside:
                text, self._answered = self._opening, 0
            if self._inside or not self._start.startswith(self._opening):
                self._opening = None
            if not self._inside:
                self._answered += len(text)
                return self._answered
        if self._inside:
            seen = self._tail + text
            _, found, text = seen.partition(self.end)
            self._inside, self._tail = not found, seen[-len(self.end) :]
        self._answered += len(text if self._answered else text.lstrip())
        return self._answered
