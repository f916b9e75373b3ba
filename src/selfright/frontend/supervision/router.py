"""Gives each sequence to the replica that will finish it soonest: by cached prefix, and by load."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import LRUCache

from selfright.frontend.supervision.holdings import Holdings
from selfright.system.fair_queue import Share, small_request_size

if TYPE_CHECKING:
    from selfright.frontend.requests.request import Choice, Request

_BLOCK = 32  # tokens; shorter common prefixes are not worth steering by
_MOST_BLOCKS = 1 << 16
# Costs are in tokens. Output has no known length, so a sequence counts for at most this many.
_OUTPUT_COST = 128
_LEAST_WINDOW = 32


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    request: Request
    choice: Choice
    priority: int  # 0 unless priorities count, or it is a background sequence
    alone_until: int = 0
    assignment: Assignment | None = None
    prompt_cost: int = 0  # what its replica has yet to compute before it can go on
    acknowledged: bool = False  # the worker that holds it now has sent an update

    @property
    def share(self) -> Share:
        return Share((self.priority, 1), self.request.tenant, self.request.submission)

    @property
    def may_be_compiling(self) -> bool:
        return self.request.has_grammar and not self.acknowledged

    @property
    def length(self) -> int:
        return len(self.request.prompt_token_ids) + len(self.choice.tokens)

    @property
    def output_cost(self) -> int:
        return min(self.request.max_tokens, _OUTPUT_COST)


class Assignment:
    """The sequences that one worker holds, and a guess at the prefixes that it has cached.

    The window is bounded, so neither a worker's memory nor the cost of replacing it grows with the
    queue, and what waits outside it can still go to whichever replica is free first.
    """

    def __init__(self, max_running: int, cache_tokens: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.aborted: list[int] = []  # the worker has yet to be told
        self.load = 0
        self._window = max(2 * max_running, _LEAST_WINDOW)
        self._small = small_request_size(max_running)
        self._priorities: dict[int, Holdings] = {}
        self._blocks = LRUCache[int, None](min(math.ceil(cache_tokens / _BLOCK), _MOST_BLOCKS))

    def has_room(self, sequence: Sequence) -> bool:
        """Sequences of a worse priority take no room from it, nor do those over their share."""
        if len(self.sequences) < self._window:
            return True
        priority = sequence.priority
        better = sum(held.total for other, held in self._priorities.items() if other < priority)
        equals = self._priorities.get(priority, Holdings())
        choices = len(sequence.request.choices)
        together = choices if choices <= self._small else 1
        return better + equals.total_with(sequence.request, 1, together) <= self._window

    def cached_tokens(self, blocks: list[int]) -> int:
        missing = (at for at, block in enumerate(blocks) if block not in self._blocks)
        return next(missing, len(blocks)) * _BLOCK

    def add(self, sequence: Sequence, blocks: list[int]) -> None:
        sequence.assignment, sequence.acknowledged = self, False
        sequence.prompt_cost = sequence.length - self.cached_tokens(blocks)
        self.sequences[sequence.id] = sequence
        self._priorities.setdefault(sequence.priority, Holdings()).change(sequence.request, 1)
        self.load += sequence.prompt_cost + sequence.output_cost
        for block in reversed(blocks):  # so that a prefix is forgotten from its far end
            self._blocks[block] = None

    def note_prompt_done(self, sequence: Sequence) -> None:
        self.load -= sequence.prompt_cost
        sequence.prompt_cost = 0

    def remove(self, sequence: Sequence) -> None:
        sequence.assignment = None
        del self.sequences[sequence.id]
        self.load -= sequence.prompt_cost + sequence.output_cost
        self._priorities[sequence.priority].change(sequence.request, -1)
        if not self._priorities[sequence.priority].total:
            del self._priorities[sequence.priority]

    def inherit_prefixes(self, other: Assignment) -> None:
        self._blocks = other._blocks

    def forget_prefixes(self) -> None:
        self._blocks.clear()


class Router:
    """For one round of dispatching, among the replicas that take work now."""

    def __init__(self, assignments: list[Assignment]) -> None:
        self._assignments = assignments
        self._request: Request | None = None
        self._blocks: list[int] = []

    def place(self, sequence: Sequence) -> Assignment | None:
        """Adds it to the best worker that has room, if any has."""
        with_room = [each for each in self._assignments if each.has_room(sequence)]
        if not with_room:
            return None
        if len(self._assignments) > 1 and sequence.request is not self._request:
            self._request, self._blocks = sequence.request, _prefix_blocks(sequence.request)
        best = min(with_room, key=lambda each: each.load - each.cached_tokens(self._blocks))
        best.add(sequence, self._blocks)
        return best


def _prefix_blocks(request: Request) -> list[int]:
    """Chained hashes of the prompt's whole blocks. A collision costs a cache miss and no more."""
    tokens, blocks = request.prompt_token_ids, []
    key = hash((request.cache_salt, request.adapter, *(image.digest for image in request.images)))
    key = hash((key, request.encoder_input and request.encoder_input.digest))
    for start in range(0, len(tokens) - _BLOCK + 1, _BLOCK):
        key = hash((key, *tokens[start : start + _BLOCK]))
        blocks.append(key)
    return blocks
