"""The arithmetic of sharing: what each model is given, and who leaves when another needs room."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from selfright.protocol.sizing import Sizing

# A model's plan allows for a whole front end. This much of that is there only once, and the rest
# stands for the model's own tokenizer and requests.
COMMON_BYTES = 150 << 20


class Occupant(Protocol):
    @property
    def reserved(self) -> int: ...


_O = TypeVar("_O", bound=Occupant)


@dataclass(frozen=True)
class Room:
    budget: int  # bytes, for the whole server
    places: int  # the most models that are loaded at once

    def grant(self, sizing: Sizing) -> int:
        """What to set aside for a model. It does not depend on which others are loaded.

        Its cache holds a whole context, and more as far as an equal share of the budget goes.
        """
        share = (self.budget - COMMON_BYTES) // self.places
        least, most = sizing.least_bytes - COMMON_BYTES, sizing.most_bytes - COMMON_BYTES
        return max(least, min(share, most))

    def holds(self, sizes: Sequence[int]) -> bool:
        return len(sizes) <= self.places and COMMON_BYTES + sum(sizes) <= self.budget

    def who_leaves(
        self, size: int, staying: Sequence[Occupant], candidates: Sequence[_O]
    ) -> list[_O] | None:
        """The earliest `candidates` that make room for `size`, or None if all of them would not."""
        kept = [size, *(each.reserved for each in staying)]
        if not self.holds(kept):
            return None
        leaving = []
        for candidate in reversed(candidates):
            if self.holds([*kept, candidate.reserved]):
                kept.append(candidate.reserved)
            else:
                leaving.append(candidate)
        return leaving
