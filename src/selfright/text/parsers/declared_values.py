"""A whole field of a response template: its text as a value, and that value as calls."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from selfright.text.parsers.delimiter import NEVER, any_of
from selfright.text.parsers.json_values import read_value
from selfright.text.parsers.parameter_types import parameter_types
from selfright.text.parsers.parameters import branches, read_literal, typed_value
from selfright.text.parsers.pythonic import read_call_list
from selfright.text.parsers.reader import MalformedError, read_whole
from selfright.text.parsers.response_template import ContentOptions, Field, ValueParser
from selfright.text.parsers.tool_format import Call, Schemas, call_from_object, whole_calls

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


def calls_in(field: Field, text: str, groups: dict[str, Any], tools: Schemas) -> list[Call]:
    """`groups` are those that the field's patterns captured."""
    options = field.content_args
    calls = _calls(field, options, text, groups)
    if options.value_parser_by:  # the model has said which values are strings
        return calls
    written, parser = calls, options.value_parser
    if parser and parser.name == "json" and parser.args.allow_non_json:  # 42 may mean "42"
        as_text = replace(options, value_parser=replace(parser, name="text"))
        with suppress(MalformedError):
            written = _calls(field, as_text, text, groups)
    pairs = zip(calls, written, strict=False)
    return [_typed(call, bare, tools.get(call.name, {})) for call, bare in pairs]


def _calls(field: Field, options: ContentOptions, text: str, groups: dict[str, Any]) -> list[Call]:
    try:
        value = _value(text, ValueParser(field.content, options))
        if field.transform_each:
            value = [_transformed(field.transform, groups | item) for item in value]
        elif field.transform is not None:
            value = _transformed(field.transform, groups | {"content": value})
        listed = value if isinstance(value, list) else [value]
        return [call_from_object(call.get("function", call)) for call in listed]
    except (AttributeError, LookupError, TypeError, ValueError):  # it has another shape
        raise MalformedError from None


def _typed(call: Call, written: Call, tool: dict[str, Any]) -> Call:
    """`written` is the same call, with each value as text if strings are written bare."""

    def typed(key: str, value: Any) -> Any:
        types = parameter_types(tool, key)
        if isinstance(value, str) == ("string" in types):
            return value
        text = value if isinstance(value, str) else written.arguments.get(key)
        return typed_value(text, branches(tool, key), types) if isinstance(text, str) else value

    return Call(call.name, {key: typed(key, value) for key, value in call.arguments.items()})


def _value(text: str, parser: ValueParser) -> Any:
    options = parser.args
    plain = text.strip() if options.strip else text
    match parser.name:
        case "json":
            try:
                marks = dict(options.string_delims)
                return read_whole(text, lambda reader: read_value(reader, marks))
            except MalformedError:
                return plain if options.allow_non_json else read_literal(text)
        case "python-call-list":
            return [vars(call) for call in whole_calls(text, read_call_list, {})]
        case "xml-inline":
            tags = (
                found.groupdict() for found in any_of(options.tag_pattern or NEVER).all_in(text)
            )
            return _members(tags, options)
        case "kv-lines":
            lines = (line.partition(options.kv_sep) for line in text.split(options.line_sep))
            trim = str.strip if options.strip else str
            return _members(
                ({"key": trim(k), "value": trim(v)} for k, is_pair, v in lines if is_pair), options
            )
        case "bool":
            return plain.lower() in ("true", "1")
        case kind:
            return {"text": str, "int": int, "float": float}[kind](plain)


def _members(pairs: Iterable[dict[str, Any]], options: ContentOptions) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for pair in pairs:
        value = _value(pair["value"] or "", options.parser_for(pair))
        values.setdefault(pair["key"], []).append(value)
    merges = options.merge_duplicates
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _transformed(transform: Any, scope: dict[str, Any]) -> Any:
    if isinstance(transform, dict):
        return {key: _transformed(inner, scope) for key, inner in transform.items()}
    if isinstance(transform, list):
        return [_transformed(inner, scope) for inner in transform]
    if not (isinstance(transform, str) and (found := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = scope
    for key in found[1].split("."):
        value = value[key]
    return value
