"""Salesforce's xLAM: a JSON list of calls, bare, in a code fence, or after another model's tag."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import MISTRAL_CALLS, TOOL_CALL_END, TOOL_CALL_START
from selfright.text.parsers.call_objects import FENCE, read_calls
from selfright.text.parsers.reader import Reader, Reading
from selfright.text.parsers.spelling import CALL_OBJECT, Spelling
from selfright.text.parsers.tool_format import Call, Emit, Schemas, ToolFormat

_LIST = Spelling("[", CALL_OBJECT, ", ", "]")


class Xlam(ToolFormat):
    name = "xlam"
    openers = (TOOL_CALL_START, MISTRAL_CALLS, FENCE)
    leading_openers = ("[",)
    outside_grammar = (TOOL_CALL_START, MISTRAL_CALLS, FENCE)
    markers = (TOOL_CALL_START, TOOL_CALL_END, MISTRAL_CALLS)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return "single JSON array" in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        tag = yield from reader.accept(TOOL_CALL_START, MISTRAL_CALLS)
        yield from read_calls(reader, tools, emit, tagged=tag is not None)
        if tag == TOOL_CALL_START:
            yield from reader.skip(TOOL_CALL_END)

    def write(self, calls: Sequence[Call]) -> str:
        return _LIST.write(calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        return {"[": _LIST.after_opener(grammar, tools, parallel)}
