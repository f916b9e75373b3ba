"""Structured output in the worker: matchers compiled off the step loop, and their masks."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from selfright.config import EngineConfig
from selfright.engine.sequence import Sequence
from selfright.errors import RequestError
from selfright.matrices import Ints
from selfright.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from llguidance import LLMatcher, LLTokenizer

_THREADS = 4  # so that a huge grammar holds up no small one
_CACHED_GRAMMARS = 64
_CACHED_CHARACTERS = 8 << 20


def load_tokenizer(config: EngineConfig, checkpoint: Checkpoint, vocab_size: int) -> LLTokenizer:
    from selfright.text.grammar.vocabulary import grammar_tokenizer

    return grammar_tokenizer(config, checkpoint.end_tokens, vocab_size)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0][:500]
        raise RequestError(
            f"The structured output cannot be enforced: {reason}. Simplify the schema or grammar.",
            "structured_outputs",
        )


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: LLMatcher, output: list[int]) -> None:
        self._matcher = compiled.deep_copy()
        for token in output:
            self.advance(token)

    @property
    def complete(self) -> bool:
        """Nothing but an end token may follow."""
        return self._matcher.is_stopped()

    def mask(self) -> Ints:
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return np.frombuffer(mask, np.int32)

    def advance(self, token: int) -> bool:
        """True if it was the end token."""
        was_complete = self.complete
        self._matcher.consume_token(token)
        _check(self._matcher)
        return was_complete or self._matcher.stop_reason() == "EndOfSentence"


@dataclass
class _Job:
    seconds: float
    future: Future[LLMatcher] = field(init=False)
    deadline: float | None = None  # set once a thread takes it up
    sequences: dict[int, Sequence] = field(default_factory=dict)


class GrammarCompiler:
    """Holds sequences back until their grammars are compiled. llguidance drops the GIL to do it."""

    def __init__(self, make_tokenizer: Callable[[], LLTokenizer]) -> None:
        self._make_tokenizer = make_tokenizer
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._jobs: dict[str, _Job] = {}
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()  # least recently used first

    @property
    def longest_deadline(self) -> float:
        return max((job.seconds for job in self._jobs.values()), default=0.0)

    def prepare(self, sequence: Sequence) -> bool:
        """True if the sequence can start now. Otherwise `finished` will yield it."""
        source = sequence.spec.sampling.grammar
        if source is None:
            return True
        if source in self._compiled:
            self._compiled.move_to_end(source)
            sequence.grammar = self._compiled[source]
            return True
        if source not in self._jobs:
            if self._threads is None:
                from concurrent.futures import ThreadPoolExecutor

                self._threads = ThreadPoolExecutor(_THREADS, "grammar")
            job = self._jobs[source] = _Job(sequence.spec.sampling.grammar_seconds)
            job.future = self._threads.submit(self._compile, source, job)
        self._jobs[source].sequences[sequence.id] = sequence
        return False

    def cancel(self, sequence: Sequence) -> bool:
        """False if the sequence was not waiting here."""
        source = sequence.spec.sampling.grammar or ""
        job = self._jobs.get(source)
        if job is None or job.sequences.pop(sequence.id, None) is None:
            return False
        if not job.sequences:
            job.future.cancel()
            del self._jobs[source]
        return True

    def finished(self) -> Iterator[tuple[Sequence, BaseException | None]]:
        for source, job in list(self._jobs.items()):
            if job.future.done():
                error = job.future.exception()
            elif job.deadline is not None and time.monotonic() > job.deadline:
                # The thread cannot be stopped, but llguidance's own limits will end its work.
                error = RequestError(
                    f"The structured output took over the limit of {job.seconds:g} s to compile "
                    "(--schema-compile-timeout). Simplify the schema or grammar.",
                    "structured_outputs",
                )
            else:
                continue
            del self._jobs[source]
            if error is None:
                self._remember(source, job.future.result())
            for sequence in job.sequences.values():
                sequence.grammar = None if error else job.future.result()
                yield sequence, error

    def _remember(self, source: str, matcher: LLMatcher) -> None:
        compiled = self._compiled
        compiled[source] = matcher
        while len(compiled) > _CACHED_GRAMMARS or sum(map(len, compiled)) > _CACHED_CHARACTERS:
            compiled.popitem(last=False)

    def _compile(self, source: str, job: _Job) -> LLMatcher:
        from selfright.text.grammar.vocabulary import new_matcher

        with self._tokenizer_lock:
            self._tokenizer = self._tokenizer or self._make_tokenizer()
        job.deadline = time.monotonic() + job.seconds
        matcher = new_matcher(self._tokenizer, source)
        # The first mask builds most of the lexer, and every copy inherits that work.
        matcher.compute_bitmask()
        _check(matcher)
        return matcher
