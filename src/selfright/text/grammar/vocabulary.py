"""The worker's side: a vocabulary as llguidance needs it, and matchers over it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from selfright.errors import RequestError
from selfright.text.grammar.check import LIMITS
from selfright.text.markers import MARKERS
from selfright.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from selfright.config import EngineConfig

# No merge reaches past it, so it takes the space that some tokenizers put before a text.
_LEAD = "\x02"


def grammar_tokenizer(
    config: EngineConfig, end_token_ids: Sequence[int], vocab_size: int
) -> LLTokenizer:
    """Takes a fraction of a second, so build it once. Masks cover `vocab_size` ids."""
    return wrap_tokenizer(
        Tokenizer.load(config.tokenizer or config.model), end_token_ids, vocab_size
    )


def wrap_tokenizer(
    tokenizer: Tokenizer, end_token_ids: Sequence[int], vocab_size: int
) -> LLTokenizer:
    # A checkpoint's config may leave out the token that its chat turns end with.
    ends = [i for i in dict.fromkeys([tokenizer.eos_token_id, *end_token_ids]) if i is not None]
    if not ends:
        raise RequestError("Structured output needs an end token, and this model names none.")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, ends, vocab_size)), eos_token=ends)


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Releases the GIL while it compiles."""
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
    if matcher.is_error():
        raise RequestError(
            f"structured_outputs cannot be enforced: {matcher.get_error()[:500]}",
            "structured_outputs",
        )
    return matcher


class _Vocabulary:
    """What TokenizerWrapper reads. No text in a grammar matches a token listed as special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: list[int], vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = ends[0]
        added = tokenizer.added_tokens_decoder
        self._special = {i for i in tokenizer.special_ids if added[i].content not in MARKERS}
        self._special.update(ends)
        self.tokens = [self._spell(token_id) for token_id in range(vocab_size)]
        self.special_token_ids = sorted(i for i in self._special if i < vocab_size)
        self._lead_ids = self._encode(_LEAD)

    def __call__(self, data: bytes) -> list[int]:
        """How the model would write these bytes in the middle of a text."""
        text = data.decode(errors="replace")
        ids = self._encode(text)
        if not self._spells(ids, data):
            ids = self._encode(_LEAD + text)[len(self._lead_ids) :]
        return ids if self._spells(ids, data) else self._longest_first(data)

    def _spell(self, token_id: int) -> bytes:
        try:
            return self._tokenizer.token_bytes(token_id)
        except KeyError:  # padding: llguidance never allows an empty token
            return b""

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _spells(self, ids: list[int], data: bytes) -> bool:
        usable = self._special.isdisjoint(ids) and max(ids, default=0) < len(self.tokens)
        return usable and b"".join(self.tokens[i] for i in ids) == data

    @cached_property
    def _id_of(self) -> dict[bytes, int]:
        return {token: i for i, token in enumerate(self.tokens) if i not in self._special}

    def _longest_first(self, data: bytes) -> list[int]:
        """For text that the tokenizer would normalise, or take for a special token."""
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + 32), start, -1)
            end = next((end for end in ends if data[start:end] in self._id_of), None)
            if end is None:
                break
            ids.append(self._id_of[data[start:end]])
            start = end
        return ids
