"""DeepSeek V3 and V3.1: a section of calls between markers. They differ only inside a call."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import DEEPSEEK_CALL_BEGIN as CALL_BEGIN
from selfright.text.markers import DEEPSEEK_CALL_END as CALL_END
from selfright.text.markers import DEEPSEEK_CALLS_BEGIN as CALLS_BEGIN
from selfright.text.markers import DEEPSEEK_CALLS_END as CALLS_END
from selfright.text.markers import DEEPSEEK_SEPARATOR as SEPARATOR
from selfright.text.parsers.call_objects import FENCE, read_arguments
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


class DeepSeekV31(ToolFormat):
    name = "deepseek_v31"
    openers = (CALLS_BEGIN,)
    markers = (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)

    _before_name = ""
    _before_arguments = SEPARATOR
    _after_arguments = ""
    _between_calls = ""

    @classmethod
    def recognises(cls, template: str) -> bool:
        return CALLS_BEGIN in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        yield from reader.expect(CALLS_BEGIN)
        yield from reader.expect(CALL_BEGIN)
        while True:
            yield from reader.expect(self._before_name)
            name = yield from reader.name()
            yield from reader.expect(self._before_arguments.strip())
            yield from read_arguments(reader, name, emit)
            yield from reader.skip(FENCE)
            yield from reader.skip(CALL_END)
            yield from reader.spaces()
            if not (yield from reader.accept(CALL_BEGIN)):
                yield from reader.skip(CALLS_END)
                return

    def write(self, calls: Sequence[Call]) -> str:
        written = (self._head(c.name) + to_json(c.arguments) + self._tail() for c in calls)
        return CALLS_BEGIN + self._between_calls.join(written) + CALLS_END

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        call = f"{json_calls(grammar, tools, self._head)} {grammar.text(self._tail())}"
        calls = repeated(grammar, call, [self._between_calls], parallel)
        return {CALLS_BEGIN: f"{calls} {grammar.text(CALLS_END)}"}

    def _head(self, name: str) -> str:
        return CALL_BEGIN + self._before_name + name + self._before_arguments

    def _tail(self) -> str:
        return self._after_arguments + CALL_END


class DeepSeekV3(DeepSeekV31):
    """R1 writes this one too."""

    name = "deepseek_v3"

    _before_name = "function" + SEPARATOR
    _before_arguments = "\n```json\n"
    _after_arguments = "\n```"
    _between_calls = "\n"

    @classmethod
    def recognises(cls, template: str) -> bool:
        return CALLS_BEGIN in template and "```json" in template
