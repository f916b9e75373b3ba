"""How a format's calls are written: as text for a prompt, and as a grammar.

A response template cannot say this, since its patterns match many spellings.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.json_values import escaped, to_json
from selfright.text.parsers.parameters import (
    NULL,
    branches,
    each_parameter,
    is_never_quoted,
    listed_strings,
    whole_pattern,
)
from selfright.text.parsers.tool_format import Call, Schemas, repeated

CALL_OBJECT = '{"name": "{name}", "arguments": {arguments}}'
_HOLE = re.compile(r"\{(name|index|arguments|key|value)\}")


@dataclass(frozen=True)
class Spelling:
    opener: str  # before the first call
    call: str  # with {name}, {arguments}, and perhaps its {index}
    between: str = ""
    closer: str = ""  # after the last call
    first: str = ""  # between the opener and the first call
    parameter: str = ""  # with {key} and {value}. Without it, the arguments are a JSON object
    string_parameter: str = ""  # the same, for a string that is written with no escapes
    comma: str = ""  # between parameters

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            _filled(
                self.call,
                name=escaped(call.name),
                index=str(at),
                arguments=self._arguments(call.arguments),
            )
            for at, call in enumerate(calls)
        )
        return self.opener + self.first + self.between.join(written) + self.closer

    def after_opener(self, grammar: Grammar, tools: Schemas, parallel: bool) -> str:
        def term(name: str) -> str:
            head, tail = self.call.split("{arguments}")
            texts = (
                grammar.text(_filled(part, name=escaped(name))) for part in head.split("{index}")
            )
            arguments = self._arguments_term(grammar, tools[name])
            return f"{' /[0-9]{1,4}/ '.join(texts)} {arguments} {grammar.text(tail)}"

        calls = repeated(grammar, grammar.either(map(term, tools)), [self.between], parallel)
        return f"{grammar.text(self.first)} {calls} {grammar.text(self.closer)}"

    def _in_order(self, keys: Iterable[str]) -> Iterable[str]:
        return keys

    def _value(self, value: Any) -> str:
        return to_json(value)

    def _value_term(self, grammar: Grammar, schema: Any) -> str:
        return grammar.json(schema)

    def _arguments(self, arguments: dict[str, Any]) -> str:
        def written(key: str) -> str:
            if self.string_parameter and isinstance(arguments[key], str):
                return _filled(self.string_parameter, key=key, value=arguments[key])
            return _filled(self.parameter, key=key, value=self._value(arguments[key]))

        if not self.parameter:
            return to_json(arguments)
        return self.comma.join(map(written, self._in_order(arguments)))

    def _arguments_term(self, grammar: Grammar, tool: dict[str, Any]) -> str:
        if not self.parameter:
            return grammar.json(tool)
        members = {
            key: (self._parameter_term(grammar, key, schema, branches(tool, key)), required)
            for key, schema, required in each_parameter(grammar, tool)
        }
        return grammar.members([members[key] for key in self._in_order(members)], self.comma)

    def _parameter_term(
        self, grammar: Grammar, key: str, schema: Any, allowed: list[dict[str, Any]]
    ) -> str:
        """A string with other constraints than these is quoted, since only JSON can hold it."""

        def in_json(schema: Any) -> str:
            start, end = self.parameter.split("{value}")
            start = grammar.text(_filled(start, key=key))
            return f"{start} {self._value_term(grammar, schema)} {grammar.text(end)}"

        listed = listed_strings(allowed)
        if not (self.string_parameter and (listed or is_never_quoted(allowed))):
            return in_json(schema)
        start, end = self.string_parameter.split("{value}")
        writes_alike = self.string_parameter == self.parameter
        if listed:
            values = [*listed, "null"] if NULL in allowed and writes_alike else listed
            value = grammar.choice([value + end for value in values])
        elif pattern := whole_pattern(allowed):
            value = grammar.regex_until(pattern, end)
        else:
            value = f"{grammar.text_until(end.strip())} {grammar.text(end[len(end.rstrip()) :])}"
        term = f"{grammar.text(_filled(start, key=key))} {value}"
        return (
            term if writes_alike or NULL not in allowed else grammar.either([term, in_json(NULL)])
        )


def _filled(form: str, **texts: str) -> str:
    return _HOLE.sub(lambda hole: texts[hole[1]], form)
