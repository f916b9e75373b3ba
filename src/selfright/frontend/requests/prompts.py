"""Checks the forms that a prompt comes in, for generating and pooling alike."""

from __future__ import annotations

import hashlib
import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from selfright.protocol.errors import RequestError
from selfright.sampling_params import check_token_ids
from selfright.text.tokenization.tokenizer import Tokenizer


def prompt_parts(prompt: Any, *extra: str) -> Mapping[str, Any]:
    """The prompt as a dict. `extra` are the keys that only this kind of request takes."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": () if prompt is None else prompt}
    keys = ("prompt", "prompt_token_ids", "cache_salt", *extra)
    for key, value in prompt.items():
        if key not in keys and value is not None:
            raise RequestError(
                f"This prompt cannot take {reprlib.repr(key)}. It takes {', '.join(keys)}.",
                "prompt",
            )
    text = prompt.get("prompt")
    has_no_other = all(prompt.get(key) is None for key in ("prompt_token_ids", "prompt_embeds"))
    if not isinstance(text, str) and (text is not None or has_no_other):
        raise RequestError(
            "A prompt needs a string as `prompt`, or token ids as `prompt_token_ids`.", "prompt"
        )
    return prompt


def as_sequence(given: Any) -> Sequence[Any]:
    """Token ids whose length can be checked, before any of them is."""
    tokens = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(tokens, list | tuple):
        raise _not_tokens(given)
    return tokens


def checked_tokens(given: Sequence[Any], vocab_size: int) -> list[int]:
    if not given:
        raise empty_prompt()
    kinds = set(map(type, given))
    if bool in kinds:
        raise _not_tokens(given)
    try:
        tokens = list(given if kinds == {int} else map(operator.index, given))
    except TypeError:
        raise _not_tokens(given) from None
    if not 0 <= min(tokens) <= max(tokens) < vocab_size:
        check_token_ids("prompt", tokens, vocab_size)
    return tokens


def need_tokenizer(tokenizer: Tokenizer | None, field: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(
            f"{field} needs a tokenizer, but --skip-tokenizer-init is set. Use token ids.", field
        )
    return tokenizer


def salt_digest(salt: Any) -> str | None:
    """A digest, so that a salt of any length or spelling can cross to the worker."""
    if salt is None:
        return None
    if not isinstance(salt, str) or not salt:
        raise RequestError("cache_salt must be a string that is not empty.", "cache_salt")
    return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


def empty_prompt() -> RequestError:
    return RequestError("The prompt is empty: it needs at least one token.", "prompt")


def _not_tokens(given: Any) -> RequestError:
    return RequestError(
        f"prompt must be text or a list of integer token ids; got {reprlib.repr(given)}.", "prompt"
    )
