"""A costly grammar's masks, made in a child process that can be limited and stopped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from selfright.system.bounded.attempt import Attempt, current_attempt
from selfright.system.bounded.process import (
    BoundedProcess,
    Job,
    Killed,
    Outcome,
    OutOfMemory,
    OutOfTime,
)
from selfright.text.grammar import masks
from selfright.text.grammar.limits import memory_for, over_the_time_limit
from selfright.text.grammar.masks import Mask, cannot_enforce
from selfright.text.grammar.vocabulary import VocabularySource

_VOCABULARY_SECONDS = 60.0
_VOCABULARY_MEMORY = 1 << 36  # it is the operator's, and tokenizers' threads reserve a great deal
_SECONDS_A_TOKEN = 0.05
_CHEAP_SECONDS = 0.01
_CHEAP_MASKS = 32  # in a row


@dataclass
class MaskBudget:
    """The CPU time left to a request's masks. Each token adds to it, up to the limit."""

    request: object  # kept alive, so that its id() stands for it
    limit: float
    left: float


class GrammarProcess:
    def __init__(self, vocabulary: VocabularySource, source: str) -> None:
        self._vocabulary = vocabulary
        self._source = source
        self._memory = 2 * memory_for(len(source))  # for the grammar, and for its sequences' copies
        self._growth = 0
        self._cheap_masks = 0
        self._newest_key = -1  # that has had a mask
        self._process: BoundedProcess | None = None
        self._attempt = Attempt(quick_seconds=None)
        self._thread = ThreadPoolExecutor(1, "masks", current_attempt.set, (self._attempt,))

    def ask(
        self, key: int, output: Sequence[int], live_keys: Collection[int], budget: MaskBudget
    ) -> Future[Mask]:
        return self._thread.submit(self._mask, (key, tuple(output), set(live_keys)), budget)

    def has_proved_cheap(self, newest_key: int) -> bool:
        """In time and in memory, with every sequence so far. Keys are given out in order."""
        is_quick = self._cheap_masks >= _CHEAP_MASKS and self._newest_key >= newest_key
        return is_quick and self._growth < self._memory // 3

    def close(self) -> None:
        """Returns at once. The child is gone a moment later, whatever it was doing."""
        self._attempt.abandoned = True
        self._thread.submit(self._end)
        self._thread.shutdown(wait=False)

    def _end(self) -> None:
        if self._process is not None:
            self._process.end()

    def _mask(self, arguments: tuple[Any, ...], budget: MaskBudget) -> Mask:
        try:
            try:
                return self._try_mask(arguments, budget)
            except Killed:
                return self._try_mask(arguments, budget)
        except OutOfMemory:
            budget.left = 0
            raise cannot_enforce(
                f"it needs more than the limit of {self._memory >> 20} MiB of memory"
            ) from None

    def _try_mask(self, arguments: tuple[Any, ...], budget: MaskBudget) -> Mask:
        too_slow = cannot_enforce(
            f"following it takes more than {_SECONDS_A_TOKEN * 1000:g} ms a token, and has used "
            f"up {budget.limit:g} s (--schema-compile-timeout)"
        )
        if budget.left <= 0:
            raise too_slow
        if self._process is None:
            self._start(budget)
        try:
            outcome = self._run(masks.held_mask, arguments, budget.left)
        except OutOfTime:
            budget.left = 0
            raise too_slow from None
        budget.left = min(budget.left - outcome.seconds + _SECONDS_A_TOKEN, budget.limit)
        self._cheap_masks = self._cheap_masks + 1 if outcome.seconds < _CHEAP_SECONDS else 0
        self._newest_key = max(self._newest_key, arguments[0])
        mask: Mask = outcome.result()
        return mask

    def _start(self, budget: MaskBudget) -> None:
        self._process, self._growth = BoundedProcess(niceness=5), 0
        self._cheap_masks = 0
        try:
            loading = (self._vocabulary,), _VOCABULARY_SECONDS, _VOCABULARY_MEMORY
            self._process.run(Job(masks.hold_vocabulary, *loading)).result()
            self._run(masks.hold_grammar, (self._source,), budget.limit).result()
        except BaseException as error:
            self._end()
            self._process = None
            if isinstance(error, OutOfTime):
                budget.left = 0
                raise cannot_enforce(over_the_time_limit(budget.limit)) from None
            raise

    def _run(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float
    ) -> Outcome:
        process, self._process = self._process, None  # if it raises, it has ended
        assert process is not None
        outcome = process.run(Job(function, arguments, seconds, self._memory - self._growth))
        self._process = process
        self._growth += outcome.growth
        return outcome
