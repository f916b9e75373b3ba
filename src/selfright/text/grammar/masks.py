"""The tokens that a grammar allows next. The same code runs in a worker and in its children."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from selfright.protocol.errors import RequestError
from selfright.text.grammar.check import LIMITS
from selfright.text.grammar.vocabulary import VocabularySource

# For the step loop: no one mask takes much over 50 ms, nor a matcher much over 30 MiB. Limits end
# the work with an error, and never change a mask.
NARROW_LIMITS = LLParserLimits(
    max_items_in_row=LIMITS.max_items_in_row,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=700_000,
    step_max_items=100_000,
    max_lexer_states=50_000,
    max_grammar_size=LIMITS.max_grammar_size,
    verbose_errors=False,
)


class Mask(NamedTuple):
    bits: bytes
    may_end: bool
    must_end: bool


def cannot_enforce(reason: str) -> RequestError:
    reason = reason.strip().partition("\n")[0][:500]
    return RequestError(
        f"The structured output cannot be enforced: {reason}. Simplify the schema or grammar.",
        "structured_outputs",
    )


def new_matcher(tokenizer: LLTokenizer, source: str, limits: LLParserLimits = LIMITS) -> LLMatcher:
    """Releases the GIL while it compiles."""
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise cannot_enforce(matcher.get_error())
    return matcher


def next_mask(matcher: LLMatcher, new_tokens: Sequence[int] = ()) -> Mask:
    """The first mask builds most of the lexer, and every later copy inherits that work."""
    for token in new_tokens:
        matcher.consume_token(token)
    mask = Mask(matcher.compute_bitmask(), matcher.is_accepting(), matcher.is_stopped())
    if matcher.is_error():
        raise cannot_enforce(matcher.get_error())
    return mask


@dataclass
class _ChildState:
    """What a child that serves one grammar keeps between jobs."""

    vocabulary: LLTokenizer = field(init=False)
    compiled: LLMatcher = field(init=False)
    places: dict[int, tuple[LLMatcher, int]] = field(default_factory=dict)  # with tokens consumed


_held = _ChildState()


def hold_vocabulary(source: VocabularySource) -> None:
    _held.vocabulary, _ = source.load()


def hold_grammar(source: str) -> None:
    _held.compiled = new_matcher(_held.vocabulary, source)
    next_mask(_held.compiled)


def held_mask(key: int, output: Sequence[int], live_keys: Collection[int]) -> Mask:
    """The mask after `output`, which extends whatever was last given under the same key."""
    places = _held.places = {k: place for k, place in _held.places.items() if k in live_keys}
    matcher, consumed = places.pop(key) if key in places else (_held.compiled.deep_copy(), 0)
    mask = next_mask(matcher, output[consumed:])
    places[key] = matcher, len(output)
    return mask
