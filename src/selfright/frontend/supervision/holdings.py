"""How much of a limit each tenant and request has taken, counted so that none shuts out another."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable

from selfright.frontend.requests.request import Request


class Holdings:
    """Sequences, by tenant and submission."""

    def __init__(self) -> None:
        self.total = 0
        self._tenants: dict[str, Counter[int]] = {}

    def change(self, request: Request, count: int) -> None:
        self.total += count
        submissions = self._tenants.setdefault(request.tenant, Counter())
        submissions[request.submission] += count
        if not submissions[request.submission]:
            del submissions[request.submission]
            if not submissions:
                del self._tenants[request.tenant]

    def total_with(self, request: Request, count: int, least: int = 0) -> int:
        """With `count` more of this request's, and no request or tenant counted as more than it.

        It is taken to have `least` or more. Held to a limit, the k-th largest has at most a k-th
        of it. So the true total is bounded too, by the limit times its logarithm for each tenant.
        """
        submissions = self._tenants.get(request.tenant, Counter())
        size = max(submissions[request.submission] + count, least)
        own = count + _capped_sum(submissions.values(), size)
        others = (each.total() for each in self._tenants.values() if each is not submissions)
        return own + _capped_sum(others, own)


class LiveSequences:
    """Those that count against the queue's limit. Callers add them; the journal removes them."""

    def __init__(self) -> None:
        self._holdings = Holdings()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._holdings.total

    def change(self, request: Request, count: int) -> None:
        if not request.background:
            with self._lock:
                self._holdings.change(request, count)

    def has_room(self, request: Request, count: int, limit: int) -> bool:
        """With none live, there is room for any one submission."""
        with self._lock:
            total = self._holdings.total
            if not total or total + count <= limit:
                return True
            return self._holdings.total_with(request, count) <= limit


def _capped_sum(counts: Iterable[int], most: int) -> int:
    return sum(count if count < most else most for count in counts)
