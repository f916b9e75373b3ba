"""Qwen3-Coder and Qwen3.5: <function=name> with a <parameter=key> element for each argument.

Strings are written bare, so only the tool's schema tells "42" from 42.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import TOOL_CALL_END, TOOL_CALL_START
from selfright.text.parsers.parameters import branches, each_parameter, read_literal
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.tool_format import Call, Emit, Schemas, ToolFormat, repeated, to_json

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_ANY_STRING, _NULL = {"type": "string"}, {"type": "null"}


class Qwen3Coder(ToolFormat):
    name = "qwen3_coder"
    openers = (TOOL_CALL_START, _FUNCTION)  # these models often leave out the outer tag
    markers = (TOOL_CALL_START, TOOL_CALL_END)
    ends_thinking = (f"{TOOL_CALL_START}\n{_FUNCTION}",)  # Qwen3.5 may skip </think> before it

    @classmethod
    def recognises(cls, template: str) -> bool:
        return _FUNCTION in template and _PARAMETER in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        tagged = yield from reader.accept(TOOL_CALL_START)
        yield from reader.expect(_FUNCTION)
        name = yield from reader.name()
        if not tagged and name not in tools:
            raise MalformedError
        yield from reader.expect(">")
        arguments = {}
        while (yield from reader.expect(_PARAMETER, _FUNCTION_END)) == _PARAMETER:
            key = yield from reader.until(">")
            arguments[key] = _typed((yield from _value(reader)), branches(tools.get(name, {}), key))
        emit(Call(name, arguments))
        yield from reader.spaces()
        if (yield from reader.accept(TOOL_CALL_END)):
            reader.take()

    def write(self, calls: Sequence[Call]) -> str:
        def written(call: Call) -> str:
            elements = "".join(
                f"{_PARAMETER}{key}>\n{value if isinstance(value, str) else to_json(value)}\n"
                f"{_PARAMETER_END}\n"
                for key, value in call.arguments.items()
            )
            body = f"{_FUNCTION}{call.name}>\n{elements}{_FUNCTION_END}"
            return f"{TOOL_CALL_START}\n{body}\n{TOOL_CALL_END}"

        return "\n".join(map(written, calls))

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        def term(name: str) -> str:
            members = [
                (_element(grammar, key, schema, branches(tools[name], key)), required)
                for key, schema, required in each_parameter(grammar, tools[name])
            ]
            return grammar.text(f"{name}>\n") + " " + grammar.members(members)

        end = grammar.text(f"{_FUNCTION_END}\n{TOOL_CALL_END}")
        call = f"{grammar.either(map(term, tools))} {end}"
        calls = repeated(grammar, call, [f"\n{TOOL_CALL_START}\n{_FUNCTION}"], parallel)
        return {TOOL_CALL_START: grammar.text(f"\n{_FUNCTION}") + " " + calls, _FUNCTION: calls}


def _value(reader: Reader) -> Reading[str]:
    """A closing tag ends the value only if the next parameter or the function's end follows."""
    pieces = []
    while True:
        pieces.append((yield from reader.until(_PARAMETER_END)))
        spaces = yield from reader.spaces()
        if (yield from reader.peek(_PARAMETER, _FUNCTION_END)):
            return "".join(pieces).removeprefix("\n").removesuffix("\n")
        pieces += [_PARAMETER_END, spaces]


def _listed_strings(allowed: list[dict[str, Any]]) -> list[str]:
    """The values of a parameter that is nothing but a choice among strings (or null)."""
    values: list[Any] = []
    for branch in allowed:
        listed = [branch["const"]] if "const" in branch else branch.get("enum")
        if branch != _NULL:
            if len(branch.keys() - {"type"}) > 1 or not isinstance(listed, list):
                return []
            values += listed if branch.get("type", "string") == "string" else [None]
    return values if all(isinstance(value, str) for value in values) else []


def _is_any_string(allowed: list[dict[str, Any]]) -> bool:
    return _ANY_STRING in allowed and all(branch in (_ANY_STRING, _NULL) for branch in allowed)


def _element(grammar: Grammar, key: str, schema: Any, allowed: list[dict[str, Any]]) -> str:
    """Only JSON can hold a string to a pattern or a length, so such a string gets its quotes."""
    start, end = grammar.text(f"{_PARAMETER}{key}>\n"), f"\n{_PARAMETER_END}\n"
    if _is_any_string(allowed):
        return start + " " + grammar.text_until(_PARAMETER_END) + " " + grammar.text("\n")
    if listed := _listed_strings(allowed):
        values = [*listed, "null"] if _NULL in allowed else listed
        return f"{start} {grammar.choice([value + end for value in values])}"
    return f"{start} {grammar.json(schema)} {grammar.text(end)}"


def _typed(text: str, allowed: list[dict[str, Any]]) -> Any:
    if text in _listed_strings(allowed):
        return text
    if _is_any_string(allowed):
        return None if _NULL in allowed and text in ("null", "None") else text
    try:
        value = read_literal(text)
    except MalformedError:
        return text
    only_strings = all(branch.get("type") in ("string", "null") for branch in allowed)
    return text if only_strings and not isinstance(value, str | None) else value
