"""Llama 3: the reply is {"name": ..., "parameters": {...}}, perhaps after <|python_tag|>."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import PYTHON_END, PYTHON_START, PYTHON_TAG
from selfright.text.parsers.call_objects import read_calls
from selfright.text.parsers.pythonic import read_call_list
from selfright.text.parsers.reader import Reader, Reading
from selfright.text.parsers.tool_format import (
    Call,
    Emit,
    Schemas,
    ToolFormat,
    json_calls,
    repeated,
    to_json,
)


class Llama3Json(ToolFormat):
    name = "llama3_json"
    openers: tuple[str, ...] = (PYTHON_TAG,)
    leading_openers: tuple[str, ...] = ("{",)
    markers: tuple[str, ...] = (PYTHON_TAG,)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters"' in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        tag = yield from reader.accept(PYTHON_TAG)
        yield from read_calls(reader, tools, emit, tagged=tag is not None)

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(to_json({"name": c.name, "parameters": c.arguments}) for c in calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        body = json_calls(grammar, tools, lambda name: f'"name": {to_json(name)}, "parameters": ')
        calls = repeated(grammar, body + ' "}"', ["; {"], parallel)
        return {"{": calls, PYTHON_TAG: '"{" ' + calls}


class Llama4Json(Llama3Json):
    """Its template puts the reply's text between two tags, and the calls after them."""

    name = "llama4_json"
    openers = (PYTHON_START, PYTHON_END)
    leading_openers = ("{", "[")
    markers, outside_grammar = openers, (*openers, "[")

    @classmethod
    def recognises(cls, template: str) -> bool:
        return "<|header_start|>" in template and '{"name": function name' in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        if tag := (yield from reader.accept(*self.openers)):
            reader.take()
            yield from reader.spaces()
        first = yield from reader.peek("{", "[")
        if first == "[":  # the model often writes Python, whatever it is told
            yield from read_call_list(reader, tools, emit, tagged=False)
        elif first:
            yield from read_calls(reader, tools, emit, tagged=tag is not None)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        return {"{": super().grammar(grammar, tools, parallel)["{"]}
