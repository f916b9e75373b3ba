"""Tells, as a reply's text arrives, how much of its end belongs to the answer."""

from __future__ import annotations

from selfright.sampling_params import ThoughtMarkers
from selfright.text.parsers.delimiter import any_of, literally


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


class ChannelTracker:
    """For a reply whose every part has a header, which is no part of the answer."""

    _TAIL = 64  # characters that are kept, in which a part's end may have begun

    def __init__(self, markers: ThoughtMarkers) -> None:
        self.end = markers.ends[0]
        self._header, self._answer_end = any_of(markers.header), any_of(markers.answer_end)
        self._thought_end = any_of(literally([self.end]))
        self._in_header, self._in_thought = not markers.begun, bool(markers.begun)
        self._text = ""  # the header so far, or the part's last characters
        self._answered = 0

    def add(self, text: str) -> int:
        """The length so far of the part that is being written, or 0 unless that is an answer."""
        self._text += text
        while True:
            if self._in_header:
                if self._header.is_undecided(self._text, 0):
                    return 0
                found = self._header.match(self._text)
                self._in_header, self._in_thought = False, bool(found and found["thought"])
                text = self._text = self._text[found.end() if found else 0 :]
            end = self._thought_end if self._in_thought else self._answer_end
            if not (found := end.search(self._text)):
                break
            self._in_header, self._text, self._answered = True, self._text[found.end() :], 0
        self._text = self._text[-self._TAIL :]
        if not self._in_thought:
            self._answered += len(text if self._answered else text.lstrip())
        return self._answered


def tracker_for(markers: ThoughtMarkers | None) -> ThoughtTracker | ChannelTracker | None:
    """None for a completion, whose text is all answer: only a chat knows how its reply begins."""
    if markers is None or markers.begun is None:
        return None
    return ChannelTracker(markers) if markers.header else ThoughtTracker(markers)
