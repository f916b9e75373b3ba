"""If two servers do not fit in memory, the kernel should end the one that has no clients yet."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_FIRST_TO_GO = "1000"


class OomPreference:
    """Holds for this process, and for those that it starts, until `withdraw`."""

    def __init__(self) -> None:
        self._usual = "0"
        with suppress(OSError):
            self._usual = _score("self").read_text()
            _score("self").write_text(_FIRST_TO_GO)

    def withdraw(self, workers: Iterable[int]) -> None:
        for process in ("self", *map(str, workers)):
            with suppress(OSError):
                _score(process).write_text(self._usual)


def _score(process: str) -> Path:
    return Path(f"/proc/{process}/oom_score_adj")
