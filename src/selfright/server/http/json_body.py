"""Strict JSON, read in pieces.

A C parser holds the interpreter's lock until it is done, which for a body of 32 MiB would stall
every stream even from another thread. So each call into C here gets a bounded share of the work.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import msgspec

from selfright.protocol import checks
from selfright.protocol.errors import RequestError

_PIECE = 128 * 1024
# Deep enough to reach each prompt of a batch. Every level costs one more pass over the bytes.
_LEVELS_SPLIT = 3
_MOST_SHARED = 2**18  # about the largest vocabulary
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_COMMA = re.compile(b",")
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def parse_json(
    body: bytes, max_depth: int, max_items: int, most_entries: Mapping[str, int] | None = None
) -> Any:
    """A large field that `most_entries` names is refused before its entries are built."""
    _check_shape(body, max_depth, max_items)
    try:
        # An array must be well formed before it is cut up. Reading an object's fields shows that.
        is_object = body[:64].lstrip().startswith(b"{")
        checked = body if is_object else msgspec.json.decode(body, type=msgspec.Raw)
        return _decode(memoryview(checked), _LEVELS_SPLIT, most_entries)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"The body is not valid JSON: {error}. It must be UTF-8, with no NaN, Infinity or "
            "unpaired surrogate."
        ) from None


def _check_shape(body: bytes, max_depth: int, max_items: int) -> None:
    """Refuses what would exhaust the stack or the heap, before any of it is built."""
    for depth, items, _ in shape_so_far(body):
        if depth > max_depth:
            raise RequestError(f"The body is nested more than {max_depth} deep (--max-json-depth).")
        if items > max_items:
            raise RequestError(
                f"The body holds more than {max_items} strings, arrays and objects "
                "(--max-json-items)."
            )


def shape_so_far(text: bytes) -> Iterator[tuple[int, int, int]]:
    """For each piece: its greatest depth, and the items and the commas up to its end."""
    depth = containers = quotes = commas = 0
    pending_escape = b""
    for start in range(0, len(text), _PIECE):
        piece = pending_escape + text[start : start + _PIECE]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.split(b'"')
        unquoted = b"".join(between_quotes[quotes % 2 :: 2])
        brackets = unquoted.translate(None, _NOT_BRACKETS)
        commas += unquoted.count(b",")
        quotes += len(between_quotes) - 1
        containers += brackets.count(b"[") + brackets.count(b"{")
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        yield max(depths), containers + quotes // 2, commas
        if depth < 0:
            return  # the parser stops here too, and says why


def _decode(text: memoryview, levels: int, most_entries: Mapping[str, int] | None = None) -> Any:
    opening = bytes(text[:64]).lstrip()[:1]
    if len(text) <= _PIECE or not levels or opening not in (b"{", b"["):
        return msgspec.json.decode(text)
    if opening == b"{":
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        for name, most in (most_entries or {}).items():
            for _, _, commas in shape_so_far(bytes(fields.get(name, b""))):
                checks.at_most(name, commas + 1, most, "entries")
        within = {"sampling_params": most_entries}  # a user's own data may have the same names
        return {
            name: _decode(memoryview(raw), levels - 1, within.get(name))
            for name, raw in fields.items()
        }
    inside = text[1:-1]
    pieces = (bytes(inside[start : start + _PIECE]) for start in range(0, len(inside), _PIECE))
    if not any(mark in piece for piece in pieces for mark in (b'"', b"[", b"{")):
        return _decode_numbers(inside)
    items = msgspec.json.decode(text, type=list[msgspec.Raw])
    return [_decode(memoryview(raw), levels - 1) for raw in items]


def _decode_numbers(inside: memoryview) -> list[Any]:
    """The inside of a well-formed flat array, such as token ids, can be cut at any comma.

    Equal integers share one object, because millions of objects would be freed in one call too.
    """
    numbers: list[Any] = []
    shared: dict[int, int] = {}
    start = 0
    while start < len(inside):
        comma = _COMMA.search(inside, start + _PIECE)
        end = comma.start() if comma else len(inside)
        piece = bytes(inside[start:end])
        found = msgspec.json.decode(b"[%b]" % piece)
        only_integers = not piece.translate(None, b"0123456789, \t\r\n")  # 1.0 and true equal 1
        can_share = only_integers and len(shared) < _MOST_SHARED
        numbers += map(shared.setdefault, found, found) if can_share else found
        start = end + 1
    return numbers
