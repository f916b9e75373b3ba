"""The tokens that give a chat its structure, and how a text is encoded that only quotes some."""

from __future__ import annotations

import secrets
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers


class QuotingText(str):
    """A prompt in which a control token that spans one of `breaks` is plain text.

    What str's methods and operators return has no breaks: hand this very object to the tokenizer.
    """

    breaks: Sequence[int]  # sorted offsets
    controls: ControlTokens

    @classmethod
    def of(cls, text: str, breaks: Sequence[int], controls: ControlTokens) -> QuotingText:
        quoting = cls(text)
        quoting.breaks, quoting.controls = breaks, controls
        return quoting

    def breaks_into(self, start: int, length: int) -> bool:
        """A token of one character has its break after it."""
        following = bisect_right(self.breaks, start)
        return following < len(self.breaks) and self.breaks[following] < start + max(length, 2)


def cut(text: str, start: int, stop: int) -> str:
    """text[start:stop], with its breaks if it has any."""
    if not isinstance(text, QuotingText):
        return text[start:stop]
    breaks = [at - start for at in text.breaks if start < at <= stop]
    return QuotingText.of(text[start:stop], breaks, text.controls)


class ControlTokens:
    def __init__(
        self, backend: tokenizers.Tokenizer, spellings: Mapping[int, str], unknown_id: int | None
    ) -> None:
        self.spellings = spellings  # by id, without any spaces around them
        self._backend = backend
        self._unknown_id = unknown_id
        self._added: dict[int, Any] = backend.get_added_tokens_decoder()
        # Such a token is also found in a text that only normalises to it, as capitals may.
        self.have_other_spellings = backend.normalizer is not None and any(
            self._added[index].normalized for index in spellings
        )
        self._secret = secrets.randbits(128)

    def encode(self, text: QuotingText) -> list[int]:
        """With no special tokens around it. Unless it quotes a token, as the tokenizer has it."""
        [usual] = self._backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = usual.ids
        pieces, done, quotes = [], 0, False
        for index, (start, stop) in zip(ids, usual.offsets, strict=True):
            if (spelling := self.spellings.get(index)) is None:
                continue
            at = text.find(spelling, start, stop)
            if at < 0 or text.breaks_into(at, len(spelling)):
                quotes = True
            else:
                pieces += [text[done:at], self._alias(index)]
                done = at + len(spelling)
        if not quotes:
            return ids
        backend, true_ids = self._aliased
        whole = "".join([*pieces, text[done:]])
        [aliased] = backend.encode_batch_fast([whole], add_special_tokens=False)
        ids = []
        for index in aliased.ids:
            ids += [true_ids[index]] if index in true_ids else self._as_text(index)
        return ids

    def _alias(self, index: int) -> str:
        return f"<{self._secret}:{index}>"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by their aliases, and its added tokens' ids.

        Encoding the stretches between tokens one by one would not do: spaces beside a token and
        at a text's start have rules of their own. The vocabulary is shared, not copied.
        """
        backend = tokenizers.Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (step := getattr(self._backend, stage)) is not None:
                setattr(backend, stage, step)
        renamed = {}
        for index, token in self._added.items():
            content = token.content
            if index in self.spellings:
                content = content.replace(self.spellings[index], self._alias(index))
            flags = ("single_word", "lstrip", "rstrip", "normalized")
            renamed[index] = tokenizers.AddedToken(content, **{f: getattr(token, f) for f in flags})
        backend.add_tokens(list(renamed.values()))
        return backend, {backend.token_to_id(t.content): index for index, t in renamed.items()}

    def _as_text(self, index: int) -> list[int]:
        """Some vocabularies can build a control token from ordinary pieces."""
        if index not in self.spellings or index == self._unknown_id:
            return [index]
        model = self._backend.model
        return [token.id for letter in self.spellings[index] for token in model.tokenize(letter)]
