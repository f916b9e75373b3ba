"""Holds one sequence's reasoning to its budget. Its state follows from the output alone."""

from __future__ import annotations

from selfright.protocol.messages import ThinkingBudget

_OTHER_TEXT = b"\xff"  # stands for any token that is no part of a marker


class Thought:
    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._begun = budget.start is None
        self._ended = False
        self._text = b""  # the output's beginning until the thought has begun; then its end
        self._left = budget.tokens
        self._closed = 0  # closing tokens written so far

    @property
    def forced(self) -> int | None:
        """The token that must come next, once the budget is spent."""
        if self._ended or not self._begun or self._left > 0:
            return None
        return self._budget.closing[self._closed]

    def add(self, token: int) -> None:
        if self._ended:
            return
        budget = self._budget
        self._text += budget.spellings.get(token, _OTHER_TEXT)
        if self._begun:
            self._closed = self._closed + 1 if token == self.forced else 0
            self._left -= 1
            closed = self._closed == len(budget.closing)
            self._ended = closed or any(end in self._text for end in budget.ends)
            self._text = self._text[-max(map(len, budget.ends)) :]
        else:  # a reply is reasoning only if it begins with the marker
            assert budget.start is not None
            self._text = self._text.lstrip()
            self._begun = self._text.startswith(budget.start)
            self._ended = not (self._begun or budget.start.startswith(self._text))
