"""The formats that a checkpoint declares in its `response_template`: vLLM's `hf` parsers."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.protocol.errors import RequestError
from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.declared_calls import DeclaredCalls
from selfright.text.parsers.delimiter import plain_text, unescaped
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.reasoning import Channels, ReasoningFormat
from selfright.text.parsers.response_template import Field, ResponseTemplate
from selfright.text.parsers.tool_format import Call, Emit, Schemas, ToolFormat, whole_calls

_EXAMPLE = Call("get_weather", {"city": "Oslo", "days": 3})
_EXAMPLE_TOOL = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
_UNWRITABLE = (
    "this model's response_template says how to read a call, but not how to write one. "
    "If its format is built in, name it with --tool-call-parser"
)


class DeclaredTools(ToolFormat):
    """`twin` is the format that the chat template suggests, if it writes what this one reads."""

    name = "hf"

    def __init__(self, field: Field, shown: ToolFormat) -> None:
        super().__init__()
        self._calls = DeclaredCalls(field)
        self.opening = self._calls.opening
        self.twin = shown if self._reads(shown.write([_EXAMPLE])) else None
        patterns = (field.opening, field.closing, field.content_args.tag_pattern or "")
        self.markers = (*map(unescaped, patterns), *sum(field.content_args.string_delims, ()))
        self.markers += self.twin.markers if self.twin else ()

    def read(self, reader: Reader, tools: Schemas, emit: Emit) -> Reading[None]:
        return self._calls.read(reader, tools, emit)

    def write(self, calls: Sequence[Call]) -> str:
        if self.twin is None:
            raise RequestError(f"The chat template has no place for calls, and {_UNWRITABLE}.")
        return self.twin.write(calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        if self.twin is None:
            grammar.refuse(_UNWRITABLE)
        return self.twin.grammar(grammar, tools, parallel)

    def _reads(self, text: str) -> bool:
        found = self._calls.opening.search(text)
        try:
            tools = {_EXAMPLE.name: _EXAMPLE_TOOL}
            return bool(
                found and whole_calls(text[found.start() :], self.read, tools) == [_EXAMPLE]
            )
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
