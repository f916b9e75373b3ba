"""Notices an output that has begun to go round in a circle."""

from __future__ import annotations

import numpy as np

from selfright.protocol.messages import Repetition


class RepetitionDetector:
    """Entry i of each array is for patterns of i + 1 tokens."""

    def __init__(self, limits: Repetition) -> None:
        self._first = limits.shortest - 1
        self._recent = np.full(limits.longest, -1)  # the newest token first
        # How many of the last tokens equal the one so far back.
        self._runs = np.zeros(limits.longest, np.int64)
        self._enough = np.arange(1, limits.longest + 1) * (limits.count - 1)

    def add(self, token: int) -> bool:
        """Whether the output now ends in a repeated pattern."""
        self._runs = np.where(self._recent == token, self._runs + 1, 0)
        self._recent = np.concatenate(([token], self._recent[:-1]))
        return bool((self._runs >= self._enough)[self._first :].any())
