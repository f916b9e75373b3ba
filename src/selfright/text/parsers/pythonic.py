"""Llama 3.2 and 4, among others: the reply is a Python list of calls, [f(a=1), g(b="x")]."""

from __future__ import annotations

import re
from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import PYTHON_END, PYTHON_START
from selfright.text.parsers.json_values import QUOTES, copy_value
from selfright.text.parsers.parameters import read_literal
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.spelling import Spelling
from selfright.text.parsers.tool_format import (
    Call,
    CallPiece,
    Emit,
    Schemas,
    ToolFormat,
    strict_json,
    to_json,
)

PYTHON_LIST = Spelling("[", "{name}({arguments})", ", ", "]", parameter="{key}={value}", comma=", ")
_PLAIN = re.compile(r"""[^"'()\[\]{},]*""")


class Pythonic(ToolFormat):
    name = "pythonic"
    openers = (PYTHON_START,)
    leading_openers = ("[",)
    markers = (PYTHON_START, PYTHON_END)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return PYTHON_START in template or "[func_name1(" in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        tagged = yield from reader.accept(PYTHON_START)
        yield from read_call_list(reader, tools, emit, tagged is not None)
        yield from reader.skip(PYTHON_END)

    def write(self, calls: Sequence[Call]) -> str:
        return PYTHON_LIST.write(calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        calls = PYTHON_LIST.after_opener(grammar, tools, parallel)
        return {"[": calls, PYTHON_START: f'"[" {calls} {grammar.text(PYTHON_END)}?'}


def read_call_list(
    reader: Reader, tools: Schemas, emit: Emit, tagged: bool = True
) -> Reading[None]:
    """Between tags, the brackets and commas may be left out, and an empty list is no call."""
    yield from reader.spaces()
    listed = yield from reader.accept("[")
    if listed and tagged and (yield from reader.accept("]")):
        reader.take()
        return
    while True:
        name = yield from reader.name()
        if not tagged and name not in tools:  # just an answer that begins with a bracket
            raise MalformedError
        yield from _arguments(reader, name, emit)
        yield from reader.skip(",")
        if (yield from reader.skip("]")) or (yield from reader.at_end()):
            return
        if (yield from reader.peek("<")):
            return


def _arguments(reader: Reader, name: str, emit: Emit) -> Reading[None]:
    def write(text: str) -> None:
        emit(CallPiece(name, text))

    yield from reader.expect("(")
    before = "{"
    while True:
        yield from reader.spaces()
        if (yield from reader.accept(")")):
            return emit(CallPiece(name, "{}" if before == "{" else "}", last=True))
        label = f"{before}{to_json((yield from reader.name()))}: "
        yield from reader.expect("=")
        yield from reader.spaces()
        if (yield from reader.peek(*QUOTES)):
            yield from copy_value(reader, write, label)
            yield from reader.spaces()
        else:
            write(label + strict_json(read_literal((yield from reader.captured(_value(reader))))))
        yield from reader.accept(",")
        before = ", "


def _value(reader: Reader) -> Reading[None]:
    """Reads up to the comma or parenthesis that ends it."""
    depth = 0
    while True:
        yield from reader.run(_PLAIN)
        if depth == 0 and (yield from reader.peek(",", ")")):
            return
        found = (yield from reader.accept('"""', "'''")) or (yield from reader.character())
        if found[0] in "\"'":
            yield from reader.string(found)
        elif found != ",":
            depth += 1 if found in "([{" else -1
            if depth < 0:
                raise MalformedError
