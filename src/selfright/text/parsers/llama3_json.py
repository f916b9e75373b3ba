"""Llama 3: the reply is {"name": ..., "parameters": {...}}, perhaps after <|python_tag|>."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import PYTHON_TAG
from selfright.text.parsers.call_objects import read_calls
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
    openers = (PYTHON_TAG,)
    leading_openers = ("{",)
    markers = (PYTHON_TAG,)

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
