"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import TOOL_CALL_END, TOOL_CALL_START
from selfright.text.parsers.call_objects import FENCE, read_calls
from selfright.text.parsers.reader import Reader, Reading
from selfright.text.parsers.spelling import CALL_OBJECT, Spelling
from selfright.text.parsers.tool_format import Call, Emit, Schemas, ToolFormat

_ONE_BY_ONE = Spelling(TOOL_CALL_START, f"\n{CALL_OBJECT}\n{TOOL_CALL_END}", f"\n{TOOL_CALL_START}")
# For a template that shows no format. Shown the other form, a small model calls for everything.
_AS_A_LIST = Spelling(TOOL_CALL_START, CALL_OBJECT, ", ", f"]{TOOL_CALL_END}", first="[")


class Hermes(ToolFormat):
    name = "hermes"
    openers = (TOOL_CALL_START,)
    leading_openers = outside_grammar = ("{", "[", FENCE)  # small models leave out the tags
    ends_thinking = tuple(TOOL_CALL_START + start for start in ("\n{", "{", " {", "[{"))
    markers = (TOOL_CALL_START, TOOL_CALL_END)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return TOOL_CALL_START in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        tag = yield from reader.accept(TOOL_CALL_START)
        yield from read_calls(reader, tools, emit, tagged=tag is not None)
        yield from reader.skip(TOOL_CALL_END)

    def write(self, calls: Sequence[Call]) -> str:
        return self._spelling.write(calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        return {TOOL_CALL_START: self._spelling.after_opener(grammar, tools, parallel)}

    @property
    def _spelling(self) -> Spelling:
        return _ONE_BY_ONE if self.recognises(self.template) else _AS_A_LIST
