"""Reads the calls that a response template's `tool_calls` field declares."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from selfright.text.parsers.call_objects import ARGUMENT_KEYS, read_arguments, read_calls
from selfright.text.parsers.declared_values import calls_in
from selfright.text.parsers.delimiter import any_of
from selfright.text.parsers.pythonic import read_call_list
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.response_template import Field
from selfright.text.parsers.tagged_parameters import TaggedParameters
from selfright.text.parsers.tool_format import Call, Emit, Schemas


class DeclaredCalls:
    """The usual shapes are streamed. A call of any other goes out whole, at its end.

    `tag` is given for a format that is built in. A first call without it must name a tool.
    """

    def __init__(self, field: Field, tag: str | None = None) -> None:
        self._field, self._tag = field, tag or ""
        self.opening = any_of(field.opening)
        self._another = any_of(rf"\s*(?:{field.opening})")
        self._close = any_of(field.closing)
        self._blanks_and_close = any_of(rf"\s*(?:{field.closing})")
        self._marks = dict(field.content_args.string_delims)
        function = field.transform
        if isinstance(function, dict):
            function = function.get("function", function)
        self._holds_calls = not self._marks and _is_unchanged(function, field.transform_each)
        captured = self.opening.groups - self._close.groups - {"content"}
        forms = {group: {"name": f"{{{group}}}", "arguments": "{content}"} for group in captured}
        self._name = next((group for group, form in forms.items() if form == function), None)
        self._parameters = None
        if self._name and field.content == "xml-inline":
            with suppress(ValueError):
                self._parameters = TaggedParameters(field, skips_text=tag is None)

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        found = yield from reader.read_match(self.opening)
        if found is None:
            yield from reader.character()  # or the same opener would be found again
            raise MalformedError
        if self._name and not found[0].startswith(self._tag) and found[self._name] not in tools:
            raise MalformedError
        while found:
            groups = {name: text for name, text in found.groupdict().items() if text is not None}
            yield from self._read_field(reader, groups, tools, emit)
            found = yield from reader.read_match(self._another)

    def _read_field(
        self, reader: Reader, groups: dict[str, Any], tools: Schemas, emit: Emit
    ) -> Reading[None]:
        name, kind = groups.get(self._name or ""), self._field.content
        if name and self._parameters:
            return (yield from self._parameters.read(reader, name, tools, emit))
        if name and kind == "json":
            if (yield from reader.read_match(self._blanks_and_close)):
                return emit(Call(name, {}))
            yield from read_arguments(reader, name, emit, self._marks)
        elif self._holds_calls and kind == "json":
            yield from read_calls(reader, tools, emit)
        elif self._holds_calls and kind == "python-call-list":
            yield from read_call_list(reader, tools, emit)
        else:
            return (yield from self._read_whole(reader, groups, tools, emit))
        read = reader.take()
        reader.put_back(read[len(read.rstrip()) :])  # blanks, read in looking for another call
        yield from reader.read_closing(self._blanks_and_close)
        reader.take()

    def _read_whole(
        self, reader: Reader, groups: dict[str, Any], tools: Schemas, emit: Emit
    ) -> Reading[None]:
        pieces: list[str] = []
        yield from reader.pass_to(self._close, pieces.append, spare_cut_off=True)
        if found := (yield from reader.peek_match(self._close)):
            groups = groups | {k: text for k, text in found.groupdict().items() if text is not None}
        yield from reader.read_closing(self._close)
        if not (found or reader.ended_by_model):
            raise MalformedError
        for call in calls_in(self._field, "".join(pieces), groups, tools):
            emit(call)


def _is_unchanged(function: Any, for_each: bool) -> bool:
    """Whether a transform takes its name and arguments from where the usual objects have them."""
    source = "" if for_each else "content."
    usual = [
        {"name": f"{{{source}name}}", "arguments": f"{{{source}{key}}}"} for key in ARGUMENT_KEYS
    ]
    return function in (None, "{content}", *usual)
