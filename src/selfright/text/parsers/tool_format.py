"""What a tool-call format provides: it reads calls, writes them, and spells them as a grammar."""

from __future__ import annotations

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.delimiter import Delimiter
from selfright.text.parsers.json_values import to_json as to_json
from selfright.text.parsers.reader import MalformedError, Reader, Reading, read_whole

Schemas = Mapping[str, dict[str, Any]]  # each tool's parameters, by the tool's name


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallPiece:
    """More of a call that is being written. After its first, the call cannot be taken back."""

    name: str
    text: str  # of its arguments, as JSON
    last: bool = False


Emit = Callable[[Call | CallPiece], None]


class ToolFormat(ABC):
    """One instance serves every request, so it keeps no state of a reply."""

    name: ClassVar[str]
    openers: tuple[str, ...] = ()  # texts that begin calls, anywhere in a reply
    leading_openers: tuple[str, ...] = ()  # those that count only at a reply's start
    outside_grammar: tuple[str, ...] = ()  # those that count only if none is enforced
    markers: tuple[str, ...] = ()  # texts whose special tokens it must see
    ends_thinking: tuple[str, ...] = ()  # a call's beginning, in mid-thought
    opening: Delimiter | None = None  # counts in the place of `openers`, if no grammar holds those

    def __init__(self, template: str = "") -> None:
        self.template = template

    @classmethod
    def recognises(cls, template: str) -> bool:
        """Whether a chat template's source shows that its model writes this format."""
        return False

    @abstractmethod
    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        """Reads from an opener on, and emits each call whole or in pieces, or MalformedError."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The calls as the model would write them."""

    @abstractmethod
    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        """For every opener, a Lark term for all that follows it. A forced call uses the first."""

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"


def strict_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):  # a set, an infinity, ...
        raise MalformedError from None


def call_from_object(call: dict[str, Any]) -> Call:
    """From {"name": ..., "arguments": ...}, as models write it."""
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):  # encoded twice, as the wire format would have it
        try:
            arguments = json.loads(arguments or "{}", strict=False)
        except (ValueError, RecursionError):
            raise MalformedError from None
    if not name or not isinstance(name, str) or not isinstance(arguments, dict | None):
        raise MalformedError
    return Call(name, arguments or {})


def whole_calls(
    text: str, read: Callable[[Reader, Schemas, Emit], Reading[None]], tools: Schemas
) -> list[Call]:
    """Of a text that has ended, and that is nothing but calls."""
    calls: list[Call] = []
    pieces: list[str] = []

    def emit(given: Call | CallPiece) -> None:
        if isinstance(given, Call):
            return calls.append(given)
        pieces.append(given.text)
        if given.last:
            calls.append(Call(given.name, json.loads("".join(pieces))))
            pieces.clear()

    read_whole(text, lambda reader: read(reader, tools, emit))
    return calls


def json_calls(grammar: Grammar, tools: Schemas, head: Callable[[str], str]) -> str:
    """A term for any one tool: `head(name)`, and then its arguments as JSON."""
    return grammar.either(
        f"{grammar.text(head(name))} {grammar.json(schema)}" for name, schema in tools.items()
    )


def repeated(grammar: Grammar, call: str, separators: Iterable[str], parallel: bool) -> str:
    separator = " | ".join(map(grammar.text, separators))
    return f"{call} (({separator}) {call})*" if parallel else call
