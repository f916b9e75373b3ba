"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import TOOL_CALL_END, TOOL_CALL_START
from selfright.text.parsers.reader import Reader, Reading
from selfright.text.parsers.tool_format import (
    Call,
    Emit,
    Schemas,
    ToolFormat,
    call_from_object,
    json_calls,
    repeated,
    to_json,
)


class Hermes(ToolFormat):
    name = "hermes"
    openers = (TOOL_CALL_START,)
    markers = (TOOL_CALL_START, TOOL_CALL_END)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return TOOL_CALL_START in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        yield from reader.expect(TOOL_CALL_START)
        call = call_from_object((yield from reader.json_object()))
        yield from reader.spaces()
        if not (yield from reader.at_end()):  # models often end the reply without the last tag
            yield from reader.expect(TOOL_CALL_END)
        emit(call)

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{TOOL_CALL_START}\n{to_json(vars(c))}\n{TOOL_CALL_END}" for c in calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        body = json_calls(
            grammar, tools, lambda name: f'\n{{"name": {to_json(name)}, "arguments": '
        )
        call = body + " " + grammar.text("}\n" + TOOL_CALL_END)
        return {TOOL_CALL_START: repeated(grammar, call, ["\n" + TOOL_CALL_START], parallel)}
