"""Llama 3.2 and 4, among others: the reply is a Python list of calls, [f(a=1), g(b="x")]."""

from __future__ import annotations

import re
from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import PYTHON_END, PYTHON_START
from selfright.text.parsers.json_values import QUOTES, copy_value
from selfright.text.parsers.parameters import each_parameter, read_literal
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.tool_format import (
    Call,
    CallPiece,
    Emit,
    Schemas,
    ToolFormat,
    repeated,
    strict_json,
    to_json,
)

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
        yield from reader.expect("[")
        while True:
            name = yield from reader.name()
            if not tagged and name not in tools:  # just an answer that begins with a bracket
                raise MalformedError
            yield from _arguments(reader, name, emit)
            closer: str | None = yield from reader.expect(",", "]")
            reader.take()
            yield from reader.spaces()
            if closer == "]" or (yield from reader.accept("]")):
                yield from reader.accept(PYTHON_END)
                reader.take()
                return

    def write(self, calls: Sequence[Call]) -> str:
        def written(call: Call) -> str:
            pairs = (f"{name}={to_json(value)}" for name, value in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return f"[{', '.join(map(written, calls))}]"

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        def term(name: str) -> str:
            members = [
                (f"{grammar.text(key + '=')} {grammar.json(schema)}", required)
                for key, schema, required in each_parameter(grammar, tools[name])
            ]
            return f'{grammar.text(name + "(")} {grammar.members(members, ", ")} ")"'

        calls = repeated(grammar, grammar.either(map(term, tools)), [", "], parallel) + ' "]"'
        return {"[": calls, PYTHON_START: f'"[" {calls} {grammar.text(PYTHON_END)}?'}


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
