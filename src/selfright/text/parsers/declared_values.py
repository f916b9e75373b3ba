"""A whole field of a response template: its text as a value, and that value as calls."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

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
    try:
        value = _value(text, ValueParser(field.content, field.content_args))
        if field.transform_each:
            value = [_transformed(field.transform, groups | item) for item in value]
        elif field.transform is not None:
            value = _transformed(field.transform, groups | {"content": value})
        listed = value if isinstance(value, list) else [value]
        calls = [call_from_object(call.get("function", call)) for call in listed]
    except (AttributeError, LookupError, TypeError, ValueError):  # it has another shape
        raise MalformedError from None
    if field.content_args.value_parser_by:  # the model has said which values are strings
        return calls
    return [_typed(call, tools.get(call.name, {})) for call in calls]


def _typed(call: Call, tool: dict[str, Any]) -> Call:
    def typed(key: str, value: Any) -> Any:
        types = parameter_types(tool, key)
        is_settled = not isinstance(value, str) or "string" in types
        return value if is_settled else typed_value(value, branches(tool, key), types)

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
