"""Reads the calls of every format that writes their arguments as a JSON object."""

from __future__ import annotations

from typing import Any

from selfright.text.parsers.json_values import (
    NO_MARKS,
    Marks,
    copy_members,
    has_member,
    read_key,
    read_value,
)
from selfright.text.parsers.parameter_types import declared_names
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.tool_format import CallPiece, Emit, Schemas, call_from_object

FENCE = "```"
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LABELS = ("name", "type", "id", "function")


def read_arguments(reader: Reader, name: str, emit: Emit, marks: Marks = NO_MARKS) -> Reading[None]:
    yield from reader.spaces()
    if not (yield from reader.peek("{")):
        raise MalformedError
    end = yield from copy_members(reader, lambda text: emit(CallPiece(name, text)), marks=marks)
    emit(CallPiece(name, end, last=True))


def read_call(reader: Reader, tools: Schemas, emit: Emit, tagged: bool = True) -> Reading[None]:
    """Reads {"name": ..., "arguments": ...}. Without a tag it may be just an answer in JSON."""
    yield from reader.expect("{")
    members: dict[str, Any] = {}
    while (yield from has_member(reader, "}", bool(members))):
        key, name = (yield from read_key(reader)), members.get("name")
        if not tagged and key not in (*_LABELS, *ARGUMENT_KEYS):
            raise MalformedError
        yield from reader.spaces()
        if key in ARGUMENT_KEYS and _is_name(name, tools, tagged) and (yield from reader.peek("{")):
            yield from read_arguments(reader, str(name), emit)
            return (yield from _skip_members(reader))
        members[key] = yield from read_value(reader)
    if isinstance(inner := members.get("function"), dict):  # as the wire format nests it
        members = inner
    if not _is_name(members.get("name"), tools, tagged):
        raise MalformedError
    declared = declared_names(tools.get(members["name"], {}))
    given = next((members[key] for key in ARGUMENT_KEYS if key in members), None)
    if given is None and declared:
        if not tagged:
            raise MalformedError
        given = _misplaced_arguments(members, declared)
    emit(call_from_object({"name": members["name"], "arguments": {} if given == [] else given}))


def _misplaced_arguments(members: dict[str, Any], declared: list[str]) -> dict[str, Any]:
    """They may stand beside the name, or under another key, such as "input"."""
    if beside := {key: members[key] for key in members if key in declared and key != "name"}:
        return beside
    others = {key: members[key] for key in members if key not in (*_LABELS, *ARGUMENT_KEYS)}
    objects = [value for value in others.values() if isinstance(value, dict)]
    return objects[0] if len(objects) == 1 else others


def read_calls(reader: Reader, tools: Schemas, emit: Emit, tagged: bool = True) -> Reading[None]:
    """One call or several, perhaps as a list, perhaps in a code fence."""
    yield from reader.spaces()
    if fenced := (yield from reader.accept(FENCE)):
        yield from reader.accept("json")
        yield from reader.spaces()
    listed = yield from reader.accept("[")
    yield from reader.spaces()
    # An empty list between tags says that there is nothing to call.
    if not (listed and tagged and (yield from reader.peek("]"))):
        yield from read_call(reader, tools, emit, tagged)
        while (yield from _another(reader)):
            yield from read_call(reader, tools, emit, tagged)
    if listed:
        yield from reader.skip("]")
    if fenced:
        yield from reader.skip(FENCE)


def _another(reader: Reader) -> Reading[bool]:
    yield from reader.skip(",", ";")
    yield from reader.spaces()
    return (yield from reader.peek("{")) is not None


def _is_name(name: object, tools: Schemas, tagged: bool) -> bool:
    return isinstance(name, str) and name != "" and (tagged or name in tools)


def _skip_members(reader: Reader) -> Reading[None]:
    """What follows the arguments, such as an id, and any brace too many."""
    while (yield from reader.skip(",")):
        yield from reader.spaces()
        if not (yield from reader.peek('"', "'")):
            break
        yield from read_key(reader)
        yield from read_value(reader)
        reader.take()
    while (yield from reader.skip("}")):
        pass
