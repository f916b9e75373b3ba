"""Strict JSON, read in pieces.

A C parser holds the interpreter's lock until it is done, which for a body of 32 MiB would stall
every stream even from another thread. So each call into C here gets a bounded share of the work.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import msgspec

from selfright.errors import RequestError

_PIECE = 128 * 1024
# Deep enough to reach each prompt of a batch. Every level costs one more pass over the bytes.
_LEVELS_SPLIT = 3
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def parse_json(body: bytes, max_depth: int, max_items: int) -> Any:
    _check_shape(body, max_depth, max_items)
    try:
        return _decode(memoryview(body), _LEVELS_SPLIT)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"The body is not valid JSON: {error}. It must be UTF-8, with no NaN, Infinity or "
            "unpaired surrogate."
        ) from None


def _check_shape(body: bytes, max_depth: int, max_items: int) -> None:
    """Refuses what would exhaust the stack or the heap, before any of it is built."""
    depth = containers = quotes = 0
    pending_escape = b""
    for start in range(0, len(body), _PIECE):
        piece = pending_escape + body[start : start + _PIECE]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.split(b'"')
        brackets = b"".join(between_quotes[quotes % 2 :: 2]).translate(None, _NOT_BRACKETS)
        quotes += len(between_quotes) - 1
        containers += brackets.count(b"[") + brackets.count(b"{")
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        if max(depths) > max_depth:
            raise RequestError(f"The body is nested more than {max_depth} deep (--max-json-depth).")
        if containers + quotes // 2 > max_items:
            raise RequestError(
                f"The body holds more than {max_items} strings, arrays and objects "
                "(--max-json-items)."
            )
        if depth < 0:
            return  # the parser stops here too, and says why


def _decode(text: memoryview, levels: int) -> Any:
    opening = bytes(text[:64]).lstrip()[:1]
    if len(text) <= _PIECE or not levels or opening not in (b"{", b"["):
        return msgspec.json.decode(text)
    if opening == b"{":
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        return {name: _decode(memoryview(raw), levels - 1) for name, raw in fields.items()}
    inside = bytes(memoryview(msgspec.json.decode(text, type=msgspec.Raw)))[1:-1]
    if not any(mark in inside for mark in (b'"', b"[", b"{")):
        return _decode_numbers(inside)
    items = msgspec.json.decode(text, type=list[msgspec.Raw])
    return [_decode(memoryview(raw), levels - 1) for raw in items]


def _decode_numbers(inside: bytes) -> list[Any]:
    """The inside of a well-formed flat array, such as token ids, can be cut at any comma."""
    numbers: list[Any] = []
    start = 0
    while start < len(inside):
        end = inside.find(b",", start + _PIECE)
        end = len(inside) if end < 0 else end
        numbers += msgspec.json.decode(b"[" + inside[start:end] + b"]")
        start = end + 1
    return numbers
