"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import TOOL_CALL_END, TOOL_CALL_START
from selfright.text.parsers.call_objects import FENCE, read_calls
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


class Hermes(ToolFormat):
    name = "hermes"
    openers = (TOOL_CALL_START,)
    leading_openers = outside_grammar = ("{", "[", FENCE)  # small models leave out the tags
    ends_thinking = tuple(f"{TOOL_CALL_START}{blank}{{" for blank in ("\n", "", " "))
    markers = (TOOL_CALL_START, TOOL_CALL_END)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return TOOL_CALL_START in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        tag = yield from reader.accept(TOOL_CALL_START)
        yield from read_calls(reader, tools, emit, tagged=tag is not None)
        yield from reader.skip(TOOL_CALL_END)

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{TOOL_CALL_START}\n{to_json(vars(c))}\n{TOOL_CALL_END}" for c in calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        body = json_calls(
            grammar, tools, lambda name: f'\n{{"name": {to_json(name)}, "arguments": '
        )
        call = body + " " + grammar.text("}\n" + TOOL_CALL_END)
        return {TOOL_CALL_START: repeated(grammar, call, ["\n" + TOOL_CALL_START], parallel)}
