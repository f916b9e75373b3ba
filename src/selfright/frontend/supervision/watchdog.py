"""Tells a frozen worker from a slow one, and decides how often a dead one is replaced."""

from __future__ import annotations

from dataclasses import dataclass

from selfright.arguments.flags import read_variable
from selfright.arguments.values import number

# Until it first touches its page, a worker is importing Python modules, perhaps from a cold disk.
_IMPORT_ALLOWANCE = 120.0
_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30.0


@dataclass(frozen=True)
class RecoveryLimits:
    freeze_seconds: float = 8.0
    max_restarts: int = 6  # in a row, with no token delivered between them

    @classmethod
    def from_environment(cls) -> RecoveryLimits:
        return cls(
            read_variable("SELFRIGHT_FREEZE_TIMEOUT", number.between(0.1), cls.freeze_seconds),
            int(read_variable("SELFRIGHT_MAX_RESTARTS", number.between(0), cls.max_restarts)),
        )

    def backoff(self, deaths: int) -> float:
        """Seconds to wait after this many deaths in a row. The first replacement starts at once."""
        if deaths <= 1:
            return 0.0
        return min(_FIRST_BACKOFF * 2.0 ** min(deaths - 2, 16), _LONGEST_BACKOFF)


class Watchdog:
    """Times how long the progress counter has stood still while work was pending.

    Only time in which this process ran is counted. If the laptop sleeps or the container is
    paused, the worker had no chance to run either, and the whole gap counts as two intervals.
    """

    def __init__(self, freeze_seconds: float) -> None:
        self.interval = min(freeze_seconds / 8, 0.5)
        self.still_seconds = 0.0
        self._freeze_seconds = freeze_seconds
        self._counter = 0
        self._observed_at: float | None = None

    def reset(self) -> None:
        """No work is pending, so no progress is expected."""
        self._observed_at = None

    def observe(self, now: float, counter: int) -> None:
        if self._observed_at is None or counter != self._counter:
            self.still_seconds = 0.0
        else:
            self.still_seconds += min(now - self._observed_at, 2 * self.interval)
        self._counter, self._observed_at = counter, now

    @property
    def timed_out(self) -> bool:
        return self.still_seconds >= self._freeze_seconds

    def within_allowance(self, allowance: float) -> bool:
        """Whether the phase has declared that it may take this long."""
        return self.still_seconds < (allowance if self._counter else _IMPORT_ALLOWANCE)
