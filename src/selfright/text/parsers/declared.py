"""The formats that a checkpoint declares in its `response_template`: vLLM's `hf` parsers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from selfright.protocol.errors import RequestError
from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.declared_calls import DeclaredCalls
from selfright.text.parsers.delimiter import plain_text, unescaped
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.reasoning import Channels, ReasoningFormat
from selfright.text.parsers.response_template import Field, ResponseTemplate
from selfright.text.parsers.shown_spelling import shown_spelling
from selfright.text.parsers.spelling import Spelling
from selfright.text.parsers.tool_format import Call, Emit, Schemas, ToolFormat, whole_calls

_EXAMPLE = Call("get_weather", {"city": "Oslo", "days": 3})
_LISTS = {"hours": [1, {"at": "noon", "dry": True}]}
_TYPES = {"city": "string", "days": "integer", "hours": "array"}
_EXAMPLE_TOOL = {"properties": {name: {"type": kind} for name, kind in _TYPES.items()}}
_UNWRITABLE = (
    "this model's response_template says how to read a call, and its chat template does not "
    "show how to write one. If its format is built in, name it with --tool-call-parser"
)


class DeclaredTools(ToolFormat):
    """`twin` is the format that the chat template suggests, if it writes what this one reads.

    With none, calls are written as the chat template itself writes them.
    """

    name = "hf"

    def __init__(self, field: Field, shown: ToolFormat) -> None:
        super().__init__(shown.template)
        self._field = field
        self._calls = DeclaredCalls(field)
        self.opening = self._calls.opening
        self.twin = shown if self._reads(shown, [_EXAMPLE]) else None
        patterns = (field.opening, field.closing, field.content_args.tag_pattern or "")
        self.markers = (*map(unescaped, patterns), *sum(field.content_args.string_delims, ()))
        self.markers += self.twin.markers if self.twin else ()

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        return self._calls.read(reader, tools, emit)

    def write(self, calls: Sequence[Call]) -> str:
        if (writer := self.twin or self._spelling) is None:
            raise RequestError(f"Tools and calls cannot be shown to the model: {_UNWRITABLE}.")
        return writer.write(calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        if self.twin:
            return self.twin.grammar(grammar, tools, parallel)
        if self._spelling is None:
            grammar.refuse(_UNWRITABLE)
        return {self._spelling.opener: self._spelling.after_opener(grammar, tools, parallel)}

    @cached_property
    def _spelling(self) -> Spelling | None:
        guess = shown_spelling(self._field, self.template)
        calls = [_EXAMPLE, Call(_EXAMPLE.name, {}), Call(_EXAMPLE.name, _LISTS)]
        return guess if guess and self._reads(guess, calls) else None

    def _reads(self, writer: ToolFormat | Spelling, calls: list[Call]) -> bool:
        found = self._calls.opening.search(text := writer.write(calls))
        try:
            tools = {_EXAMPLE.name: _EXAMPLE_TOOL}
            return bool(found and whole_calls(text[found.start() :], self.read, tools) == calls)
        except MalformedError:
            return False


class DeclaredThoughts(ReasoningFormat):
    """Raises ValueError unless its marks can be written, as a budget and a grammar must."""

    name = "hf"

    def __init__(self, declared: ResponseTemplate, template: str) -> None:
        super().__init__(template)
        if thought := declared.thought:
            start, end = plain_text(thought.opening), plain_text(thought.closing)
            # Some only look ahead for the end, since the prompt writes the start.
            if end and not start and not declared.answer and "(?=" in thought.opening:
                start = end.replace("/", "", 1)
            if not (start and end) or start == end:
                raise ValueError("the marks of its reasoning are not plain texts")
            self.start, self.end = start.strip(), end.strip()
        if declared.answer:
            self.channels = Channels(declared.anchor, thought or Field(), declared.answer)

    def agrees_with(self, other: ReasoningFormat | None) -> bool:
        def marks(format: ReasoningFormat) -> tuple[str, str, bool]:
            return format.start, format.end, format.channels is None

        return other is not None and marks(other) == marks(self)
