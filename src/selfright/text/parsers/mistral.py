"""Mistral: [TOOL_CALLS] and a JSON list of calls, or (newer) [TOOL_CALLS]name[ARGS]{...}."""

from __future__ import annotations

import secrets
import string
from collections.abc import Sequence

from selfright.text.grammar.builder import Grammar
from selfright.text.markers import MISTRAL_ARGUMENTS as ARGUMENTS
from selfright.text.markers import MISTRAL_CALL_ID as CALL_ID
from selfright.text.markers import MISTRAL_CALLS as CALLS
from selfright.text.parsers.call_objects import read_arguments, read_calls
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


class Mistral(ToolFormat):
    name = "mistral"
    openers = (CALLS,)
    markers = (CALLS, ARGUMENTS, CALL_ID)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return CALLS in template

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        yield from reader.expect(CALLS)
        yield from reader.spaces()
        if (yield from reader.peek("[", "{")):
            return (yield from read_calls(reader, tools, emit))
        name = yield from reader.name()
        if (yield from reader.accept(CALL_ID)):
            yield from reader.name()  # models repeat ids, so each call gets a fresh one
        yield from reader.accept(ARGUMENTS)
        yield from read_arguments(reader, name, emit)

    def write(self, calls: Sequence[Call]) -> str:
        if ARGUMENTS in self.template:
            return "".join(CALLS + c.name + ARGUMENTS + to_json(c.arguments) for c in calls)
        return CALLS + to_json([vars(call) for call in calls])

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        if ARGUMENTS in self.template:
            call = json_calls(grammar, tools, lambda name: name + ARGUMENTS)
            return {CALLS: repeated(grammar, call, [CALLS], parallel)}
        body = json_calls(grammar, tools, lambda name: f'{{"name": {to_json(name)}, "arguments": ')
        calls = repeated(grammar, body + ' "}"', [", "], parallel)
        return {CALLS: f'("[" | " [") {calls} "]"'}

    def new_id(self) -> str:
        """Mistral's templates refuse any other shape."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
