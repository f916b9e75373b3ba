"""A queue that is shared fairly between tenants, and between each tenant's requests."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from itertools import count, islice, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

_T = TypeVar("_T")


def small_request_size(seats: int) -> int:
    """Up to this many choices run together, so that they share their prompt's pages."""
    return max(seats // 16, 1)


class Share(NamedTuple):
    """Whom an item counts against."""

    rank: tuple[int, int]  # lower goes first; only equals share
    tenant: str
    request: int


class Party:
    """A rank, a tenant or a request. It lasts while any of its items waits or holds a place."""

    __slots__ = ("entry", "front", "held", "issued", "line", "load", "members", "turn", "waiting")

    def __init__(self, turn: float = 0) -> None:
        self.held = 0
        self.waiting = 0
        self.load = 0  # what it holds, or 0 for a small request
        self.turn = turn  # decides between parties that hold as much as each other
        self.entry: tuple[Any, ...] | None = None  # in its parent's line
        self.line: list[tuple[Any, ...]] = []  # sorted; each entry ends in a member or an item
        self.members: dict[Any, Party] = {}
        self.issued = 0  # the turn of its newest member
        self.front: float = 0  # the latest turn that has come up

    @property
    def size(self) -> int:
        return self.held + self.waiting


class FairQueue(Generic[_T]):
    """Within a rank, the tenant that holds the fewest places goes first, and then its request
    that holds the fewest. Equals go in order of arrival, and one that has been served lets the
    next go ahead. So requests of one item each, from one tenant, are first come, first served.
    """

    def __init__(self, seats: int) -> None:
        self._small = small_request_size(seats)
        self._ranks: dict[tuple[int, int], Party] = {}
        self._waiting_ranks: list[tuple[int, int]] = []  # sorted
        self._stamps = count()

    def add(self, share: Share, order: Any, item: _T) -> None:
        """`order` is the item's place within its request, and no other there has the same."""
        bisect.insort(self._change(share, waiting=1).line, (order, item))

    def remove(self, share: Share, order: Any) -> None:
        line = self.parties(share)[-1].line
        del line[bisect.bisect_left(line, (order,))]
        self._change(share, waiting=-1)

    def hold(self, share: Share) -> None:
        """Call it before `remove`, or a party with one item would lose its turn in between."""
        self._change(share, held=1)

    def release(self, share: Share) -> None:
        self._change(share, held=-1)

    def heads(self, per_tenant: int) -> Iterator[_T]:
        """The next items of each tenant's first requests. It is stale once the queue changes."""
        for rank in self._waiting_ranks:
            lines = (entry[-1].line for entry in self._ranks[rank].line)
            for entries in islice(zip_longest(*lines), per_tenant):
                for entry in filter(None, entries):
                    yield entry[-1].line[0][-1]

    def parties(self, share: Share) -> tuple[Party, Party, Party]:
        rank = self._ranks[share.rank]
        tenant = rank.members[share.tenant]
        return rank, tenant, tenant.members[share.request]

    def lead(self, share: Share, other: Share) -> int:
        """How many more places it holds than another of its rank: as a tenant, if they differ."""
        level = 1 if share.tenant != other.tenant else 2
        return self.parties(share)[level].load - self.parties(other)[level].load

    def is_even(self, share: Share) -> bool:
        """Its rank has one tenant, whose requests have one item each."""
        rank, tenant, _ = self.parties(share)
        return len(rank.members) == 1 and len(tenant.members) == tenant.size

    def is_alone(self, share: Share) -> bool:
        rank, _, request = self.parties(share)
        return request.size == rank.size

    def is_small(self, share: Share) -> bool:
        """Its tenant or its request has fewer items than the mean of their kind."""
        rank, tenant, request = self.parties(share)
        return (
            tenant.size * len(rank.members) < rank.size
            or request.size * len(tenant.members) < tenant.size
        )

    def _change(self, share: Share, waiting: int = 0, held: int = 0) -> Party:
        if (parent := self._ranks.get(share.rank)) is None:
            parent = self._ranks[share.rank] = Party()
        if waiting and not parent.waiting:
            bisect.insort(self._waiting_ranks, share.rank)
        parent.waiting += waiting
        parent.held += held
        if waiting and not parent.waiting:
            self._waiting_ranks.remove(share.rank)
        if not parent.size:
            del self._ranks[share.rank]
        tenant = self._change_member(parent, share.tenant, waiting, held, small=0)
        return self._change_member(tenant, share.request, waiting, held, self._small)

    def _change_member(
        self, parent: Party, name: object, waiting: int, held: int, small: int
    ) -> Party:
        if (member := parent.members.get(name)) is None:
            parent.issued += 1
            member = parent.members[name] = Party(parent.issued)
        if member.entry:
            del parent.line[bisect.bisect_left(parent.line, member.entry[:-1])]
            member.entry = None
        member.waiting += waiting
        member.held += held
        member.load = member.held if member.size > small else 0
        if held > 0:
            parent.front = max(parent.front, min(member.turn, parent.issued))
            if member.waiting > 1:  # it runs up no debt: at most the next newcomer goes first
                member.turn = min(max(member.turn, parent.front) + 1, parent.issued + 1.5)
        if member.waiting:
            member.entry = member.load, member.turn, next(self._stamps), member
            bisect.insort(parent.line, member.entry)
        elif not member.held:
            del parent.members[name]
        return member
