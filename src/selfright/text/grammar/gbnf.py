"""GBNF, which vLLM calls EBNF, to Lark: llguidance's converter, with what it lacks added."""

from __future__ import annotations

import re

from llguidance.gbnf_to_lark import GrammarParser, resolve

_PIECES = re.compile(
    r"""(?P<quoted>"(?:[^"\\]|\\.)*"?|\[(?:[^\]\\]|\\.)*\]?)|(?:\s|\#[^\n]*)+(?P<bar>\|)?""", re.S
)
_ESCAPE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)", re.S)


def gbnf_to_lark(grammar: str) -> str:
    """Raises ValueError."""
    try:
        rules = GrammarParser().parse(_PIECES.sub(_tidy, grammar))
        resolve(rules)
        start = rules.pop("start").alternatives
        lines = [str(rule) for rule in rules.values()]
        # As one terminal, a regular grammar is exact. As several, each would match greedily.
        if start.is_terminal():
            return "\n".join(["start: WHOLE__", f"WHOLE__: {start.top_str()}", *lines])
        return "\n".join([f"start: {start.top_str()}", *lines])
    except Exception as error:  # the converter raises plain Exceptions
        raise ValueError(f"it is not valid GBNF: {error}") from None


def _tidy(piece: re.Match[str]) -> str:
    """Drops comments, and lets an alternative begin a line."""
    if piece["quoted"]:
        return _ESCAPE.sub(_unescape, piece["quoted"])
    return " |" if piece["bar"] else "\n" if "\n" in piece[0] else " "


def _unescape(escape: re.Match[str]) -> str:
    """The converter mangles \\u escapes, so it gets the characters themselves."""
    if escape.lastindex is None:
        return escape[0]
    code = int(escape[escape.lastindex], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
