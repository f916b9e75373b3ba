"""What the engine needs of a tokenizer: encoding in a bounded time, spelling and the template."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from selfright.protocol.errors import RequestError
from selfright.text.tokenization.control_tokens import QuotingText, cut
from selfright.text.tokenization.files import (
    NAMED_TOKENS,
    Settings,
)
from selfright.text.tokenization.spelling import Spelling
from selfright.text.tokenization.truncation import Encoded, cut_and_join

if TYPE_CHECKING:
    import tokenizers

    from selfright.text.templates.template import ChatTemplate

# Callers bring their own threads. The library's pool ignores the CPU quota, would queue a short
# prompt behind a long one, and prints a warning whenever the user's process forks.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

_PIECE = 16384  # characters of a long text that are counted at a time
_CUT_ALLOWANCE = 32  # tokens; a cut changes only the few around it
_EXACT_BELOW = 16 * _PIECE  # shorter texts are quick to encode whole
_NO_LENGTH_LIMIT = int(1e30)


class _TokenId:
    """eos_token_id and its kin follow their tokens. Scripts assign either."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._role = name.removesuffix("_id")

    def __get__(self, tokenizer: TokenizerCore, owner: type | None = None) -> int | None:
        token = getattr(tokenizer, self._role, None)
        return None if token is None else tokenizer._token_id(token)

    def __set__(self, tokenizer: TokenizerCore, token_id: int | None) -> None:
        token = None if token_id is None else tokenizer.backend_tokenizer.id_to_token(token_id)
        setattr(tokenizer, self._role, token)


class TokenizerCore:
    """Safe to share between threads. Encoding releases the GIL."""

    is_fast = True
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    bos_token_id = _TokenId()
    eos_token_id = _TokenId()
    pad_token_id = _TokenId()
    unk_token_id = _TokenId()
    sep_token_id = _TokenId()
    cls_token_id = _TokenId()
    mask_token_id = _TokenId()

    def __init__(self, backend: tokenizers.Tokenizer, settings: Settings, name: str = "") -> None:
        self.backend_tokenizer = backend
        self.name_or_path = name
        self.model_max_length: int = settings.get("model_max_length") or _NO_LENGTH_LIMIT
        self.padding_side: str = settings.get("padding_side", "right")
        self.truncation_side: str = settings.get("truncation_side", "right")
        self.additional_special_tokens: list[str] = settings.get("additional_special_tokens", [])
        self.model_tokens: dict[str, str] = settings.get("model_tokens", {})  # as image_token
        for role in NAMED_TOKENS:
            setattr(self, role, settings.get(role) or None)
        templates = settings.get("chat_template") or {}
        self.chat_template: str | dict[str, str] | None = (
            templates["default"] if list(templates) == ["default"] else templates or None
        )
        self.response_template: Any = settings.get("response_template")
        self.added_tokens_decoder: dict[int, Any] = backend.get_added_tokens_decoder()
        added = self.added_tokens_decoder
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.vocab_size: int = backend.get_vocab_size(with_added_tokens=False)
        # Models often pad their vocabulary: ids from here on have no text.
        self.vocab_limit = max(self.vocab_size, max(added, default=0) + 1)
        self._spelling = Spelling(backend)
        self._swallows_spaces = any(token.lstrip or token.rstrip for token in added.values())

    def encode_prompt(
        self,
        text: str,
        limit: int,
        add_special_tokens: bool = True,
        keep: int | None = None,
        param: str = "prompt",
        side: str = "left",
    ) -> list[int]:
        """Encodes a user's text, in a time that `limit` bounds however long the text is.

        A text far past `limit` tokens is refused. One a little past it is returned whole, for the
        caller to refuse with its exact length. With `keep`, the rest is cut from `side`.
        """
        if len(text) > _EXACT_BELOW:
            wanted = limit if keep is None else min(keep, limit)
            part, at_least = self._find_part(text, wanted, side, param)
            if at_least > limit and (keep is None or keep > limit):
                raise RequestError(
                    f"This model's maximum context length is {limit} tokens, but {param} has "
                    f"{len(text)} characters, which make at least {at_least} tokens. "
                    f"Shorten it, or raise --max-model-len.",
                    param,
                    "context_length_exceeded",
                )
            text = part
        ids = self._encode([text], add_special_tokens, param)[0]
        return ids if keep is None else ids[:keep] if side == "right" else ids[-keep:]

    def encode_within(
        self,
        text: str,
        max_length: int,
        add_special_tokens: bool = True,
        param: str = "input",
        side: str | None = None,
    ) -> list[int]:
        """Cuts the text, but not the special tokens around it. `max_length` bounds the time."""
        return self._encode_cut([text], max_length, add_special_tokens, param, side).token_ids

    def encode_pair(
        self,
        first: str,
        second: str,
        max_length: int | None = None,
        param: str = "input",
        add_special_tokens: bool = True,
        spared: int | None = None,
        side: str | None = None,
    ) -> Encoded:
        """As a cross-encoder reads them. The longer is cut first, unless its index is `spared`."""
        return self._encode_cut(
            [first, second], max_length, add_special_tokens, param, side, spared
        )

    def cut_text(self, text: str, tokens: int, side: str = "right", param: str = "input") -> str:
        """The text of its first so many tokens or, cut from the left, of its last."""
        check_unicode(text, param)
        if len(text) > _EXACT_BELOW:
            text, _ = self._find_part(text, tokens, side, param)
        offsets = self.backend_tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(offsets) <= tokens:
            return text
        # Tokens that share a character overlap, and that character is left out.
        if side == "right":
            return text[: min(offsets[tokens - 1][1], offsets[tokens][0])]
        return text[max(offsets[-tokens][0], offsets[-tokens - 1][1]) :]

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        return self._spelling[token_id]

    def spelling(self, token_id: int) -> bytes:
        """As `token_bytes`, but empty for padding, or a gap between added tokens."""
        try:
            return self._spelling[token_id]
        except KeyError:
            return b""

    def token_text(self, token_id: int) -> str:
        """For logprobs, which may rank a padded id: that has no text."""
        if token_id >= self.vocab_limit:
            return ""
        return self._spelling[token_id].decode(errors="replace")

    def template(self, choice: str | None = None, with_tools: bool = False) -> ChatTemplate:
        """The compiled chat template. `choice` is a template's name, or its source."""
        from selfright.text.templates.template import compile_template

        return compile_template(self.get_chat_template(choice, [{}] if with_tools else None))

    def get_chat_template(
        self, chat_template: str | None = None, tools: Sequence[Any] | None = None
    ) -> str:
        own = self.chat_template
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        if chat_template is not None:
            return named.get(chat_template, chat_template)
        name = "tool_use" if tools is not None and "tool_use" in named else "default"
        if name not in named:
            others = f" by default (it has {', '.join(sorted(named))})" if named else ""
            raise RequestError(
                f"This model has no chat template{others}. Give it one with --chat-template "
                "(chat_template= in Python), or send plain text as a completion.",
                "messages",
            )
        return named[name]

    def info(self) -> dict[str, Any]:
        """The tokenizer's settings, as /tokenizer_info gives them."""
        return {
            "tokenizer_class": type(self).__name__,
            "model_max_length": self.model_max_length,
            "vocab_size": self.vocab_size,
            **{role: getattr(self, role) for role in NAMED_TOKENS},
            "additional_special_tokens": self.additional_special_tokens,
            "chat_template": self.chat_template,
        }

    def _find_part(self, text: str, wanted: int, side: str, param: str) -> tuple[str, int]:
        """The text cut from `side` to just over `wanted` tokens, and a floor on how many it has."""
        length, floor = 0, 0
        while length < len(text) and floor <= wanted:
            start = length if side == "right" else len(text) - length - _PIECE
            piece, length = text[max(start, 0) : start + _PIECE], length + _PIECE
            if self._swallows_spaces:  # an added token in the next piece may absorb any number
                piece = piece.strip()
            floor += max(len(self._encode([piece], False, param)[0]) - _CUT_ALLOWANCE, 0)
        start = 0 if side == "right" else max(len(text) - length, 0)
        return cut(text, start, start + length), floor

    def _encode_cut(
        self,
        texts: list[str],
        max_length: int | None,
        add_special_tokens: bool,
        param: str,
        side: str | None,
        spared: int | None = None,
    ) -> Encoded:
        side = side or self.truncation_side
        for index, text in enumerate(texts):
            check_unicode(text, param)
            if max_length is not None and len(text) > _EXACT_BELOW:
                texts[index], _ = self._find_part(text, max_length, side, param)
        if len(texts) == 1 and isinstance(texts[0], QuotingText):
            ids = self._encode_quoting(texts[0], add_special_tokens, max_length, side)
            return Encoded(ids, [0] * len(ids))
        backend = self.backend_tokenizer
        parts = backend.encode_batch_fast(texts, add_special_tokens=False)
        return cut_and_join(backend, parts, max_length, add_special_tokens, side, spared)

    def _encode(self, texts: list[str], add_special_tokens: bool, param: str) -> list[list[int]]:
        for text in texts:
            check_unicode(text, param)
        if len(texts) == 1 and isinstance(texts[0], QuotingText):
            return [self._encode_quoting(texts[0], add_special_tokens, None)]
        # Only the batch methods release the GIL.
        encodings = self.backend_tokenizer.encode_batch_fast(
            texts, add_special_tokens=add_special_tokens
        )
        return [encoding.ids for encoding in encodings]

    def _encode_quoting(
        self,
        text: QuotingText,
        add_special_tokens: bool,
        max_length: int | None,
        side: str = "right",
    ) -> list[int]:
        ids = text.controls.encode(text)
        sample = self.backend_tokenizer.encode("a", add_special_tokens=add_special_tokens)
        is_added = sample.special_tokens_mask
        before = sample.ids[: is_added.index(0)]
        after = sample.ids[len(is_added) - is_added[::-1].index(0) :]
        if max_length is not None:
            room = min(max(max_length - len(before) - len(after), 0), len(ids))
            ids = ids[:room] if side == "right" else ids[len(ids) - room :]
        return [*before, *ids, *after]

    def _token_id(self, token: str) -> int | None:
        index: int | None = self.backend_tokenizer.token_to_id(token)
        if index is None and self.unk_token not in (None, token):
            return self.unk_token_id
        return index


def check_unicode(text: str, param: str) -> None:
    """JSON can carry half of a surrogate pair, which is no character and has no bytes."""
    if not isinstance(text, str):
        raise RequestError(f"{param} must be a string; got {type(text).__name__}.", param)
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}. An emoji may have been cut in half.",
            param,
        ) from None
