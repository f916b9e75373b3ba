"""Logprobs in OpenAI's two layouts."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Any

from selfright.outputs import Logprob, PromptLogprobs
from selfright.text.tokenization.tokenizer import Tokenizer

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot spell

Ranking = dict[int, Logprob]


class TokenNames:
    """Names tokens by their text or, with no tokenizer, by their ids."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool | None = None) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def spelling(self, token: int) -> bytes:
        if self._tokenizer is None or token >= self._tokenizer.vocab_limit:
            return b""
        return self._tokenizer.token_bytes(token)

    def name(self, token: int, written: bool = True) -> str:
        """Names are keys, so a part of a character must not become the one replacement mark."""
        spelling = self.spelling(token)
        if self._as_ids or not spelling:
            return f"token_id:{token}"
        try:
            return spelling.decode() if written else ""
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def chat_logprobs(
    names: TokenNames, tokens: Sequence[int], rankings: Sequence[Ranking], top: int
) -> dict[str, Any]:
    def entry(token: int, ranking: Ranking) -> dict[str, Any]:
        return {
            "token": names.name(token),
            "logprob": _finite(ranking[token]),
            "bytes": list(names.spelling(token)),
        }

    content = []
    for token, ranking in zip(tokens, rankings, strict=True):
        likeliest = sorted(ranking, key=lambda listed: -ranking[listed].logprob)
        others = [entry(listed, ranking) for listed in likeliest[: top if top >= 0 else None]]
        content.append(entry(token, ranking) | {"top_logprobs": others})
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """One choice's logprobs, a stretch at a time. Offsets count characters from its start."""

    def __init__(self, names: TokenNames) -> None:
        self._names = names
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def fork(self) -> CompletionLogprobs:
        """Another that goes on from the same place."""
        other = CompletionLogprobs(self._names)
        other._characters.setstate(self._characters.getstate())
        other._offset = self._offset
        return other

    def next(
        self, tokens: Sequence[int], rankings: Sequence[Ranking | None], unwritten: int = 0
    ) -> dict[str, Any]:
        """The first `unwritten` tokens stand for no text, as a start token does."""
        names, offsets = self._names, [self._offset] * unwritten
        for token in tokens[unwritten:]:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(names.spelling(token)))
        pairs = list(zip(tokens, rankings, strict=True))
        return {
            "tokens": [names.name(token, at >= unwritten) for at, token in enumerate(tokens)],
            "text_offset": offsets,
            "token_logprobs": [ranking and _finite(ranking[token]) for token, ranking in pairs],
            "top_logprobs": [ranking and self._by_name(ranking) for ranking in rankings],
        }

    def _by_name(self, ranking: Ranking) -> dict[str, float]:
        """Where two tokens are spelled alike, the chosen one comes first and keeps the name."""
        named: dict[str, float] = {}
        for token, entry in ranking.items():
            name = self._names.name(token)
            named[f"token_id:{token}" if name in named else name] = _finite(entry)
        return named


def prompt_logprobs(rankings: PromptLogprobs | None) -> list[Ranking | None] | None:
    """vLLM's layout, which is the Python API's."""

    def finite(entry: Logprob) -> Logprob:
        return (
            entry if entry.logprob >= _FLOOR else Logprob(_FLOOR, entry.rank, entry.decoded_token)
        )

    return rankings and [r and {token: finite(e) for token, e in r.items()} for r in rankings]


def _finite(entry: Logprob) -> float:
    return max(_FLOOR, entry.logprob)
