"""Qwen3-Coder and Qwen3.5: <function=name> with a <parameter=key> element for each argument.

Strings are written bare, so only the tool's schema tells "42" from 42.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import TOOL_CALL_END, TOOL_CALL_START
from selfright.text.parsers.json_values import Write, copy_value, escaped
from selfright.text.parsers.parameter_types import Types, declared_names, parameter_types, type_of
from selfright.text.parsers.parameters import branches, each_parameter, read_literal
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

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_ENDS = tuple(
    newline + tag for tag in (_PARAMETER_END, _PARAMETER, _FUNCTION_END) for newline in ("\n", "")
)
_ANY_STRING, _NULL = {"type": "string"}, {"type": "null"}


class Qwen3Coder(ToolFormat):
    name = "qwen3_coder"
    openers = (TOOL_CALL_START, _FUNCTION)  # these models often leave out the outer tag
    markers = (TOOL_CALL_START, TOOL_CALL_END)
    ends_thinking = tuple(TOOL_CALL_START + blank + _FUNCTION for blank in ("\n", "", " ", "\n\n"))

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
        yield from _arguments(reader, name, tools.get(name, {}), emit)
        yield from reader.skip(TOOL_CALL_END)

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


def _arguments(reader: Reader, name: str, tool: dict[str, Any], emit: Emit) -> Reading[None]:
    def write(text: str) -> None:
        emit(CallPiece(name, text))

    awaited, before = declared_names(tool), "{"
    while True:
        yield from reader.spaces()
        if before != "{" and (yield from reader.model_ended()):
            break
        if (yield from reader.expect(_PARAMETER, _FUNCTION_END, TOOL_CALL_END)) != _PARAMETER:
            break
        key = (yield from reader.until(">")).strip(" \"'")
        awaited.discard(key)
        yield from _copy_parameter(reader, write, f"{before}{to_json(key)}: ", tool, key, awaited)
        before = ", "
    emit(CallPiece(name, "{}" if before == "{" else "}", last=True))


def _copy_parameter(
    reader: Reader, write: Write, label: str, tool: dict[str, Any], key: str, awaited: set[str]
) -> Reading[None]:
    """A value goes out as it is written once its type is certain, and otherwise at its end."""
    types = parameter_types(tool, key)
    yield from reader.accept("\n")
    if types <= {"array", "object", "null"} and (yield from reader.peek("[", "{")):
        yield from copy_value(reader, write, label)
        yield from reader.skip(_PARAMETER_END)
        return
    allowed = branches(tool, key)
    doubtful: tuple[str, ...] = ("null", "None") if "null" in types else ()
    doubtful += () if _is_any_string(allowed) else ('"',)
    if types - {"null"} == {"string"} and not (yield from reader.peek(*doubtful)):
        write(label + '"')
        yield from _pass_value(reader, lambda text: write(escaped(text)), awaited)
        write('"')
    else:
        pieces: list[str] = []
        yield from _pass_value(reader, pieces.append, awaited)
        write(label + strict_json(_typed("".join(pieces), allowed, types)))


def _pass_value(reader: Reader, sink: Callable[[str], object], awaited: set[str]) -> Reading[None]:
    """A tag ends the value only if what follows it fits: a value may hold such tags itself.

    Where the closing tag is left out, the value ends at a parameter that is still awaited, or at
    the end of the call.
    """
    while (yield from reader.pass_on(_VALUE_ENDS, sink)):
        text = (yield from reader.accept("\n")) or ""
        if (yield from reader.peek(*(f"{_PARAMETER}{key}>" for key in awaited))):
            return
        tag = yield from reader.expect(_PARAMETER_END, _PARAMETER, _FUNCTION_END)
        text += tag + (yield from reader.spaces())
        if tag == _PARAMETER_END and (yield from reader.peek(_PARAMETER, _FUNCTION_END)):
            return
        if tag != _PARAMETER and (yield from _call_ends(reader, tag)):
            return reader.put_back(_FUNCTION_END if tag == _FUNCTION_END else "")
        sink(text)
    raise MalformedError


def _call_ends(reader: Reader, tag: str) -> Reading[bool]:
    last = f"{TOOL_CALL_END}\n{TOOL_CALL_START}\n{_FUNCTION}"
    if (yield from reader.peek(TOOL_CALL_END if tag == _FUNCTION_END else last)):
        return True
    cut_off = (_PARAMETER, _FUNCTION_END, f"{TOOL_CALL_END}\n")
    return reader.has_ended and any(text.startswith(reader.unread) for text in cut_off)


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


def _typed(text: str, allowed: list[dict[str, Any]], types: Types) -> Any:
    if text in _listed_strings(allowed):
        return text
    if _is_any_string(allowed):
        return None if _NULL in allowed and text in ("null", "None") else text
    is_boolean = "string" not in types and text.strip().lower() in ("true", "false")
    try:
        value = read_literal(text.lower() if is_boolean else text)
        strict_json(value)
    except MalformedError:
        return text
    return text if "string" in types and type_of(value) not in types else value
