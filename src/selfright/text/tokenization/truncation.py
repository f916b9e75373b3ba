"""Cuts the tokens of a text, or of a pair, to a length. The special tokens around them survive.

The tokenizers library can do this too, but only through a setting that every thread would share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import tokenizers


class Encoded(NamedTuple):
    token_ids: list[int]
    token_types: list[int]  # 1 for a pair's second text, where the model tells them apart


def cut_and_join(
    backend: tokenizers.Tokenizer,
    parts: Sequence[tokenizers.Encoding],
    max_length: int | None,
    add_special_tokens: bool,
    side: str,
    spared: int | None = None,
) -> Encoded:
    """`side` is the end of each text that is cut. `spared` is a pair's text to keep whole."""
    if max_length is not None:
        added = backend.num_special_tokens_to_add(len(parts) == 2) if add_special_tokens else 0
        lengths = _shares([len(part) for part in parts], max(max_length - added, 0), spared)
        for part, length in zip(parts, lengths, strict=True):
            if len(part) > length:
                # What is cut off is kept in pieces, and every piece of one text would be joined to
                # every piece of the other. A second cut leaves only one.
                part.truncate(length + 1, direction=side)
                part.truncate(length, direction=side)
    whole = backend.post_process(*parts, add_special_tokens=add_special_tokens)
    return Encoded(whole.ids, whole.type_ids)


def _shares(lengths: list[int], room: int, spared: int | None) -> list[int]:
    """Unless one can be spared, the longer loses tokens until the two are level, then both do."""
    if len(lengths) == 1:
        return [room]
    if spared is not None and (whole := lengths[spared]) < room:
        return [room - whole, whole] if spared else [whole, room - whole]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
