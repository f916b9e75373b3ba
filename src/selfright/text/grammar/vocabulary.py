"""A model's vocabulary, as llguidance needs it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from llguidance import LLTokenizer, TokenizerWrapper

from selfright.protocol.errors import RequestError
from selfright.text.grammar.check import SpecialTokens
from selfright.text.markers import MARKERS
from selfright.text.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from selfright.protocol.config import EngineConfig

# No merge reaches past it, so it takes the space that some tokenizers put before a text.
_LEAD = "\x02"


class VocabularySource(NamedTuple):
    """All that any process needs to load a model's vocabulary."""

    config: EngineConfig
    end_token_ids: Sequence[int]
    vocab_size: int  # masks cover this many ids

    def load(self) -> tuple[LLTokenizer, SpecialTokens]:
        """Takes a fraction of a second, so call it once."""
        tokenizer = Tokenizer.load(self.config.tokenizer or self.config.model)
        given = tokenizer, self.end_token_ids, self.vocab_size
        return wrap_tokenizer(*given), special_tokens(*given)


def special_tokens(
    tokenizer: Tokenizer, end_token_ids: Sequence[int], vocab_size: int
) -> SpecialTokens:
    # A checkpoint's config may leave out the token that its chat turns end with.
    ends = [i for i in dict.fromkeys([tokenizer.eos_token_id, *end_token_ids]) if i is not None]
    if not ends:
        raise RequestError("Structured output needs an end token, and this model names none.")
    added = tokenizer.added_tokens_decoder
    ids = {*ends, *(i for i in tokenizer.special_ids if added[i].content not in MARKERS)}
    spellings = tuple((i, tokenizer.spelling(i)) for i in sorted(ids) if i < vocab_size)
    return SpecialTokens(vocab_size, tuple(ends), spellings)


def wrap_tokenizer(
    tokenizer: Tokenizer, end_token_ids: Sequence[int], vocab_size: int
) -> LLTokenizer:
    special = special_tokens(tokenizer, end_token_ids, vocab_size)
    wrapped = TokenizerWrapper(_Vocabulary(tokenizer, special))
    return LLTokenizer(wrapped, eos_token=list(special.ends))


class _Vocabulary:
    """What TokenizerWrapper reads. No text in a grammar matches a token listed as special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, special: SpecialTokens) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = special.ends[0]
        # Padding is empty, and llguidance never allows an empty token.
        self.tokens = [tokenizer.spelling(token_id) for token_id in range(special.vocab_size)]
        self.special_token_ids = [token_id for token_id, _ in special.spellings]
        self._special = set(self.special_token_ids)
        self._lead_ids = self._encode(_LEAD)

    def __call__(self, data: bytes) -> list[int]:
        """How the model would write these bytes in the middle of a text."""
        text = data.decode(errors="replace")
        ids = self._encode(text)
        if not self._spells(ids, data):
            ids = self._encode(_LEAD + text)[len(self._lead_ids) :]
        return ids if self._spells(ids, data) else self._longest_first(data)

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
