"""Restates a Lark grammar as one regular expression.

Only a pattern can constrain a string in JSON: llguidance reads a grammar's terminals greedily,
and could not tell where one ends among the escapes.
"""

from __future__ import annotations

import json
import re
from itertools import groupby

_LONGEST_GRAMMAR = 16384  # characters
_LONGEST_PATTERN = 8192  # the model is shown it too
_TOKEN = re.compile(
    r"""(?:\#|//).* | [ \t\r]+
    | ( \n | "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\\n])+/[imsu]*
      | %?\w+(?:-\w+)* | -> | \.\. | . )""",
    re.X,
)
_DIGITS, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = rf"(?:{_DIGITS}\.[0-9]*|\.{_DIGITS})"
_FLOAT = f"(?:{_DIGITS}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _DIGITS,
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "NUMBER": f"{_FLOAT}|{_DIGITS}",
    "SIGNED_INT": f"[+-]?{_DIGITS}",
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_DIGITS})",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class NotRegularError(Exception):
    """The grammar may be valid, but no pattern within the limits says the same."""


def lark_to_regex(source: str) -> str:
    """Raises ValueError if the grammar is invalid."""
    if len(source) > _LONGEST_GRAMMAR:
        raise NotRegularError(f"it has over {_LONGEST_GRAMMAR} characters")
    try:
        return _Translation(source).whole()
    except RecursionError:
        raise NotRegularError("it is nested too deeply") from None


class _Translation:
    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[str]] = {}  # each definition's tokens
        self._patterns: dict[str, str | None] = {}  # None while it is being translated
        self._ignored: list[str] = []
        self._gap = ""  # what may follow each terminal of a rule
        lines: list[list[str]] = []
        for is_break, run in groupby(filter(None, _TOKEN.findall(source)), "\n".__eq__):
            if (tokens := list(run))[0] == "|" and lines:
                lines[-1] += tokens
            elif not is_break:
                lines.append(tokens)
        for line in lines:
            self._define(line[line[0] in "?!" :] or line)

    def whole(self) -> str:
        if self._ignored:
            self._gap = f"(?:{self._body(self._ignored[1:], '')})*"
        return self._gap + self._named("start")

    def _define(self, line: list[str]) -> None:
        name = line[0]
        if name == "%ignore":
            self._ignored += ["|", *line[1:]]
        elif name == "%import" and line[1:2] == ["common"]:
            for before, word, after in zip(line, line[1:], [*line[2:], ""], strict=False):
                if word in _COMMON and before != "->":
                    self._patterns[line[-1] if after == "->" else word] = f"(?:{_COMMON[word]})"
        elif name.startswith("%") or line[1:2] in (["["], ["{"]):
            raise NotRegularError(f"it uses {''.join(line[:2])[:40]}")
        elif ":" in line[1:4]:  # perhaps after a priority
            self._bodies[name] = line[line.index(":") + 1 :]
        else:
            raise ValueError(f"the line that begins with {name[:40]!r} defines nothing")

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise ValueError(f"{name[:40]!r} is not defined")
            self._patterns[name] = None
            self._patterns[name] = self._body(
                self._bodies[name], "" if name.isupper() else self._gap
            )
        if (pattern := self._patterns[name]) is None:
            raise NotRegularError(f"the rule {name[:40]} refers to itself")
        return pattern

    def _body(self, tokens: list[str], gap: str) -> str:
        return self._choice(["", *reversed(tokens)], gap, "")

    def _choice(self, left: list[str], gap: str, closer: str) -> str:
        """`left` has the tokens still to read, the next one last."""
        pattern = ""
        while (token := left.pop()) != closer:
            if token == "|":
                pattern += token
            elif token == "->" and len(left) > 1:  # it only names the alternative
                left.pop()
            else:
                pattern += self._atom(token, left, gap) + _repeat(left)
            if len(pattern) > _LONGEST_PATTERN:
                raise NotRegularError(f"its pattern has over {_LONGEST_PATTERN} characters")
        return f"(?:{pattern})"

    def _atom(self, token: str, left: list[str], gap: str) -> str:
        if token == "(":
            return self._choice(left, gap, ")")
        if token == "[":
            return f"(?:{self._choice(left, gap, ']')}?)"
        if token in ("<", "@", "&", "~") or token.startswith("%"):
            raise NotRegularError(f"it uses {token[:40]}")
        if not token:
            raise ValueError("a bracket is never closed")
        if len(token) > 1 and token[0] == '"':
            text = _literal(token)
            if left[-1] == ".." and len(left) > 2:
                text = f"[{text}-{_literal(left[-2])}]"
                del left[-2:]
            pattern = f"(?{'i' * token.endswith('i')}:{text})"
        elif len(token) > 1 and token[0] == "/":
            text, _, flags = token[1:].rpartition("/")
            pattern = f"(?{flags}:{text})"
        else:
            pattern, gap = self._named(token), gap if token.isupper() else ""
        return f"(?:{pattern}{gap})" if gap else pattern


def _literal(token: str) -> str:
    text = json.loads(re.sub(r"\\x(..)|(\\.)", _in_json, token.removesuffix("i")), strict=False)
    return re.sub(r"[\\.+*?()|\[\]{}^$&~-]", r"\\\g<0>", text)


def _in_json(escape: re.Match[str]) -> str:
    return escape[2] or f"\\u00{escape[1]}"


def _repeat(left: list[str]) -> str:
    """Reads what follows an atom and says how often it comes."""
    if left[-1] in ("?", "*", "+"):
        return left.pop()
    found = re.match(r"~ (\d+)(?: \.\. (\d+))?|\{ (\d+)( ,(?: \d+)?)? }", " ".join(left[:-6:-1]))
    if found is None:
        return ""
    del left[-len(found[0].split()) :]
    return f"{{{found[1]},{found[2] or found[1]}}}" if found[1] else found[0].replace(" ", "")
