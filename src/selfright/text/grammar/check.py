"""Tries a grammar before any worker sees it.

llguidance cannot be interrupted, and forty short rules can keep it busy for minutes. So whatever
reads a client's grammar runs in a bounded child process.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from selfright.system.bounded.process import OutOfMemory, OutOfTime
from selfright.system.bounded.processes import run_bounded
from selfright.text.grammar.limits import (
    SCHEMA_LIMITS,
    memory_for,
    over_the_memory_limit,
    over_the_time_limit,
)

_T = TypeVar("_T")
# Wide enough for 2,048 tools or an enum that fills the largest schema.
LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=500_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)


class OverLimit(Exception):
    """Its text is the reason, for a refusal."""


class SpecialTokens(NamedTuple):
    """All that a grammar can name of a model's vocabulary."""

    vocab_size: int
    ends: tuple[int, ...]
    spellings: tuple[tuple[int, bytes], ...]  # by id


def within_limits(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """Runs the function in a child, with the limits for a source of `size` characters."""
    seconds, memory = SCHEMA_LIMITS.seconds, memory_for(size)
    try:
        return run_bounded(function, *arguments, seconds=seconds, memory=memory)
    except OutOfTime:
        raise OverLimit(over_the_time_limit(seconds)) from None
    except OutOfMemory:
        raise OverLimit(over_the_memory_limit(memory)) from None


def find_problem(source: str, special: SpecialTokens | None = None) -> str:
    """Why llguidance cannot enforce this source, or the empty string."""
    try:
        return _remembered_problem(source, special)
    except OverLimit as error:  # not remembered: it may have run out of time on a busy host
        return str(error)


@cached(
    LRUCache(4096),
    key=lambda source, special: (hashlib.sha256(source.encode()).digest(), special),
    lock=threading.Lock(),
)
def _remembered_problem(source: str, special: SpecialTokens | None) -> str:
    return within_limits(len(source), problem_of, source, special)


def problem_of(source: str, special: SpecialTokens | None) -> str:
    """As `find_problem`, in this process and with no limit."""
    if special is not None:
        return _problem_with(_bytes_and(special), source)
    problem = _problem_with(_single_bytes(), source)
    if not problem:
        return ""
    _, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    if not messages:
        return problem
    # Special tokens cannot be judged without the model's: see compiler.py.
    return " ".join(text for text in messages if "no tokenizer" not in text)[:1000]


def _problem_with(vocabulary: LLTokenizer, source: str) -> str:
    """Compiles the source as a worker will, and asks it for a first token."""
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LIMITS)
    if matcher.is_error():
        return matcher.get_error()[:1000]
    # A warning means that something would not be enforced, so it counts as much as an error.
    if warnings := matcher.get_grammar_warnings():
        return " ".join(warnings)[:1000]
    matcher.compute_bitmask()
    if not matcher.is_error():
        return ""
    reason = matcher.get_error().strip().partition("\n")[0]
    return "no text satisfies it" if "NoExtension" in reason else reason[:1000]


@cache
def _single_bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=1)
def _bytes_and(special: SpecialTokens) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_StubVocabulary(special)), eos_token=list(special.ends))


class _StubVocabulary:
    """A model's special tokens at their ids, and one token for each byte: quick to build."""

    bos_token_id = None

    def __init__(self, special: SpecialTokens) -> None:
        spellings = dict(special.spellings)
        self.eos_token_id = special.ends[0]
        self.special_token_ids = list(spellings)
        size = max(special.vocab_size, len(spellings) + 256)
        self.tokens = [spellings.get(token_id, b"") for token_id in range(size)]
        self._byte_ids = [i for i in range(len(spellings) + 256) if i not in spellings][:256]
        for byte, token_id in enumerate(self._byte_ids):
            self.tokens[token_id] = bytes([byte])

    def __call__(self, data: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in data]
