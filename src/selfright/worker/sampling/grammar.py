"""One sequence's place in its grammar.

A usual grammar's masks take microseconds, and are made in the step loop. One that proves costly
moves to a process of its own, and its sequence skips the steps in which no mask is ready.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from selfright.ops.matrices import Ints
from selfright.protocol.errors import RequestError

if TYPE_CHECKING:
    from concurrent.futures import Future

    from llguidance import LLMatcher

    from selfright.text.grammar.masks import Mask

# Of the step loop's CPU time. A walk through all of a large vocabulary takes about half the first.
_SECONDS_A_MASK = 0.01
_MOST_OVERRUN = 0.2


class MaskPending(Exception):
    """The sequence can draw no token in this step. It has not failed."""


@dataclass
class Compiled:
    """A grammar at its start, shared by all the sequences that use it."""

    matcher: LLMatcher  # never advanced
    first_mask: Mask
    source_length: int
    overrun: float = 0.0  # what its masks have taken beyond their allowance

    @property
    def is_costly(self) -> bool:
        return self.overrun > _MOST_OVERRUN


class Grammar:
    def __init__(self, compiled: Compiled | None, ends: Collection[int], output: list[int]) -> None:
        self._output = list(output)
        self._compiled = compiled
        self._ends = ends
        self._matcher: LLMatcher | None = None
        self._consumed = 0
        self._mask = compiled.first_mask if compiled and not output else None
        self._ask: Callable[[list[int]], Future[Mask]] | None = None
        self.asked: Future[Mask] | None = None

    @property
    def complete(self) -> bool:
        """Nothing but an end token may follow."""
        return self._current().must_end

    def move(self, ask: Callable[[list[int]], Future[Mask]]) -> None:
        """From now on, `ask` gives the mask that follows an output."""
        self._compiled = self._matcher = self._mask = None
        self._ask, self.asked = ask, ask(self._output)

    def abandon(self) -> bool:
        """False if its mask is being made at this moment."""
        return self.asked is None or self.asked.done() or self.asked.cancel()

    def mask(self) -> Ints:
        return np.frombuffer(self._current().bits, np.int32)

    def advance(self, token: int) -> bool:
        """True if it was the end token."""
        mask = self._current()
        if mask.must_end or (mask.may_end and token in self._ends):
            return True
        self._output.append(token)
        self._mask = None
        if self._ask is not None:
            self.asked = self._ask(self._output)
        return False

    def _current(self) -> Mask:
        if self._mask is None:
            if self.asked is None:
                self._mask = self._make_mask()
            elif self.asked.done():
                self._mask = self.asked.result()
            else:
                raise MaskPending
        return self._mask

    def _make_mask(self) -> Mask:
        from selfright.text.grammar.masks import next_mask

        compiled, started = self._compiled, time.thread_time()
        assert compiled is not None
        try:
            while not compiled.is_costly and time.thread_time() - started < _MOST_OVERRUN:
                self._matcher = self._matcher or compiled.matcher.deep_copy()
                if self._consumed == len(self._output):
                    return next_mask(self._matcher)
                self._matcher.consume_token(self._output[self._consumed])
                self._consumed += 1
        except RequestError:  # perhaps only over the narrow limits: the wide ones decide
            pass
        finally:
            spent = time.thread_time() - started - _SECONDS_A_MASK
            if not compiled.is_costly:
                compiled.overrun = max(compiled.overrun + spent, 0.0)
        raise MaskPending
