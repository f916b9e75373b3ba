"""Streams arguments that are written one by one between tags: a response template's `xml-inline`.

Strings are written bare, so only the tool's schema tells "42" from 42.
"""

from __future__ import annotations

import re
from typing import Any

from selfright.text.parsers.delimiter import any_of
from selfright.text.parsers.json_values import Write, copy_value, escaped, to_json
from selfright.text.parsers.parameter_types import ANY, Types, declared_names, parameter_types
from selfright.text.parsers.parameters import ANY_STRING, branches, is_never_quoted, typed_value
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.response_template import Field
from selfright.text.parsers.tool_format import CallPiece, Emit, Schemas, strict_json

_VALUE = re.compile(r"\(\?P?<value>(?:\.|\[\\s\\S\])\*\?\)")
_ENCLOSED = re.compile(r"\\.|\[(?:\\.|[^]\\])*]|\((?:\\.|[^()\\])*\)")
_CONTAINERS = {"array", "object", "null"}


class TaggedParameters:
    """Raises ValueError if the end of a value cannot be told while it is being written.

    With `skips_text`, whatever stands between the parameters is passed over, as in transformers.
    """

    def __init__(self, field: Field, skips_text: bool) -> None:
        self._options = options = field.content_args
        head, tail = _VALUE.split(options.tag_pattern or "")
        by = options.value_parser_by
        parsers = list(by.parsers.values()) if by else [options.parser_for({})]
        if (
            "|" in _ENCLOSED.sub("", head + tail)
            or options.merge_duplicates
            or any(p.name not in ("text", "json") or p.args.string_delims for p in parsers)
            or not {"key", by.group if by else "key"} <= any_of(head).groups
            or not _ENCLOSED.sub("", tail).strip("*?")
        ):
            raise ValueError
        if all(parser.args.strip for parser in parsers):
            head, tail = head + r"\s*", r"\s*" + tail
        self._skips_text = skips_text
        self._head, self._tail = any_of(head), any_of(rf"\s*{tail}")
        self._close, self._next = any_of(field.closing), any_of(head, field.closing)
        # A value may hold these tags itself, so each ends it only if what follows fits.
        self._closed = any_of(tail if skips_text else rf"{tail}(?=\s*(?:{head}|{field.closing}))")
        self._early_head = any_of(rf"\n?{head}")
        early_close = rf"\n?(?:{field.closing})(?=\s*(?:{field.opening}|\Z))"
        self._ends = any_of(self._closed.pattern, self._early_head.pattern, early_close)

    def read(self, reader: Reader, name: str, tools: Schemas, emit: Emit) -> Reading[None]:
        """Reads the end of the call too."""

        def write(text: str) -> None:
            emit(CallPiece(name, text))

        tool = tools.get(name, {})
        awaited, before = set(declared_names(tool)), "{"
        while True:
            yield from reader.pass_to(self._next, len) if self._skips_text else reader.spaces()
            if not (found := (yield from reader.read_match(self._head))):
                break
            key = _key(found["key"])
            awaited.discard(key)
            allowed, types = self._expected(tool, key, found.groupdict())
            label, before = f"{before}{to_json(key)}: ", ", "
            yield from self._copy(reader, write, label, allowed, types, awaited)
        is_closed = yield from reader.read_closing(self._close)
        if not is_closed and (before != "{" or name in tools):
            is_closed = yield from reader.model_ended()  # no text shows an end token
        if not is_closed:
            raise MalformedError
        emit(CallPiece(name, "{}" if before == "{" else "}", last=True))

    def _expected(
        self, tool: dict[str, Any], key: str, groups: dict[str, Any]
    ) -> tuple[list[dict[str, Any]], Types]:
        """The value's schemas and types. What the model says of its type overrules the tool."""
        types, is_text = parameter_types(tool, key), self._options.parser_for(groups).name == "text"
        if self._options.value_parser_by is None and not (is_text and types == ANY):
            return branches(tool, key), types
        if is_text:
            return [ANY_STRING], frozenset({"string"})
        return [{}], types if types <= _CONTAINERS else ANY

    def _copy(
        self,
        reader: Reader,
        write: Write,
        label: str,
        allowed: list[dict[str, Any]],
        types: Types,
        awaited: set[str],
    ) -> Reading[None]:
        """A value goes out as it is written once its type is certain, and otherwise at its end."""
        if types <= _CONTAINERS and (yield from reader.peek("[", "{")):
            yield from copy_value(reader, write, label)
            yield from reader.read_closing(self._tail)
            return
        doubtful: tuple[str, ...] = ("null", "None") if "null" in types else ()
        doubtful += () if is_never_quoted(allowed) else ('"',)
        if types - {"null"} == {"string"} and not (yield from reader.peek(*doubtful)):
            write(label + '"')
            yield from self._pass_value(reader, lambda text: write(escaped(text)), awaited)
            write('"')
        else:
            pieces: list[str] = []
            yield from self._pass_value(reader, pieces.append, awaited)
            write(label + strict_json(typed_value("".join(pieces), allowed, types)))

    def _pass_value(self, reader: Reader, sink: Write, awaited: set[str]) -> Reading[None]:
        """Without its closing tag, a value ends at an awaited parameter, or with the call."""
        while (yield from reader.pass_to(self._ends, sink, spare_cut_off=True)):
            if (yield from reader.read_match(self._closed)):
                return
            found = yield from reader.peek_match(self._early_head)
            if found is None or _key(found["key"]) in awaited:
                return
            sink((yield from reader.character()))
        if not (yield from reader.read_match(self._tail)):
            raise MalformedError


def _key(written: str) -> str:
    return written.strip(" \"'")
