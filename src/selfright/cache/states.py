"""State slots for hybrid models, whose recurrent layers cannot be rewound or shared by page.

A sequence owns one slot from the start, so it can always go on. All else (snapshots for prefix
hits, a slot per draft token) is taken only while slots are to spare.
"""

from __future__ import annotations

from selfright.cache.holding import NO_STATE, Holding
from selfright.cache.pool import Pool


class States(Pool):
    def __init__(self, size: int, page_size: int, snapshots: bool) -> None:
        super().__init__(size)
        self._page_size = page_size
        self._snapshots = snapshots

    def start(self, holding: Holding, snapshot: int) -> None:
        """Needs one available slot, which may be the snapshot itself."""
        holding.state = snapshot
        if snapshot != NO_STATE:
            self.hold(snapshot)
        if self.available:
            holding.own_state = self.take()
        else:
            self.withdraw(snapshot)
            holding.own_state = snapshot

    def reserve(self, holding: Holding, stop: int) -> None:
        holding.saves = {stop: holding.own_state}
        if self._snapshots and stop - holding.computed > 1:
            for position in (*holding.landmarks, stop - stop % self._page_size):
                wanted = holding.computed < position < stop and position not in holding.saves
                if wanted and self.available:
                    holding.saves[position] = self.take()

    def reserve_drafts(self, holding: Holding, stop: int, count: int) -> None:
        """Any draft may be the last one accepted. The slot being read is overwritten last."""
        for position in range(stop, stop + count):
            holding.saves[position] = self.take()
        holding.saves[stop + count] = holding.own_state

    def commit(self, holding: Holding) -> None:
        if holding.state not in (NO_STATE, holding.own_state):
            self.drop(holding.state)
        saves, holding.saves = holding.saves, {}
        holding.state = holding.own_state = saves.pop(holding.computed)
        for position, slot in sorted(saves.items()):
            if position < holding.computed:
                self._snapshot(holding, position, slot)
            self.drop(slot)
        # The state is frozen where it lies, and the next step writes to another slot.
        if self.available and self._snapshot(holding, holding.computed, holding.state):
            holding.own_state = self.take()

    def _snapshot(self, holding: Holding, position: int, slot: int) -> bool:
        if not self._snapshots or position % self._page_size:
            return False
        key = holding.keys[position // self._page_size - 1]
        if not self.publish(slot, key):
            return False
        if holding.rolling is not None:
            self.withdraw_key(holding.rolling)
        holding.rolling = None if position in holding.landmarks else key
        return True
