"""Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>, with bare keys in order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.families import NAME, Family, named_call
from selfright.text.parsers.json_values import to_json
from selfright.text.parsers.parameters import branches
from selfright.text.parsers.spelling import Spelling

_QUOTE = '<|"|>'
_STRING = f"{_QUOTE}{{value}}{_QUOTE}"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


class _Notation(Spelling):
    def _in_order(self, keys: Iterable[str]) -> Iterable[str]:
        return sorted(keys, key=str.lower)

    def _value(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (
                f"{key if key.isidentifier() else self._value(key)}:{self._value(value[key])}"
                for key in self._in_order(value)
            )
            return f"{{{','.join(members)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)

    def _value_term(self, grammar: Grammar, schema: Any) -> str:
        """Plain lists and objects are in the model's notation. Any other value is JSON."""
        [plain, *others] = _alternatives(schema) or [{}]
        if not others and plain.get("type") == "array" and plain.keys() == {"type", "items"}:
            unnamed = replace(self, parameter="{value}", string_parameter=_STRING)
            items = plain["items"]
            item = grammar.rule(unnamed._parameter_term(grammar, "", items, _alternatives(items)))
            return f'"[" ({item} ("," {item})*)? "]"'
        is_object = plain.get("type") == "object" and plain.keys() <= _PLAIN_OBJECT
        if (
            not others
            and is_object
            and plain.get("properties")
            and not plain.get("additionalProperties")
        ):
            return f'"{{" {Gemma4.spelling._arguments_term(grammar, plain)} "}}"'
        return grammar.json(schema)


def _alternatives(schema: Any) -> list[dict[str, Any]]:
    return branches({"properties": {"value": schema}}, "value")


class Gemma4(Family):
    name = "gemma4"
    signs = ("<|tool_call>call:",)
    field = named_call(
        rf"<\|tool_call>\s*call:{NAME}",
        r"<tool_call\|>",
        string_delims=[[_QUOTE, _QUOTE]],
        unquoted_keys=True,
    )
    spelling = _Notation(
        "<|tool_call>",
        "call:{name}{{arguments}}<tool_call|>",
        "<|tool_call>",
        parameter="{key}:{value}",
        string_parameter="{key}:" + _STRING,
        comma=",",
    )
