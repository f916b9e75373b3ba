"""The one state machine that reads a reply: first its reasoning, then its content and calls."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from selfright.text.parsers.events import Content, Event, Reasoning, ToolCall
from selfright.text.parsers.reader import MalformedError, Reader, Reading
from selfright.text.parsers.reasoning import ReasoningFormat, Thinking
from selfright.text.parsers.tool_format import Call, Schemas, ToolFormat


@dataclass(frozen=True)
class ExpectedReply:
    """What one request's replies may hold."""

    reasoning_format: ReasoningFormat | None = None
    thinking: Thinking = Thinking.OFF
    tool_format: ToolFormat | None = None  # None: calls are not looked for
    tools: Schemas = field(default_factory=dict)
    parallel: bool = True  # otherwise calls after the first are left out
    enforced: bool = False  # a grammar holds what follows the reasoning

    @property
    def thought_ends(self) -> tuple[str, ...]:
        if self.reasoning_format is None or self.thinking is Thinking.OFF:
            return ()
        if self.tool_format is None or self.enforced:  # or a call could slip past the grammar
            return (self.reasoning_format.end,)
        return (self.reasoning_format.end, *self.tool_format.ends_thinking)


class ReplyParser:
    """The events do not depend on how the text is cut, but for where their own texts are cut.

    Blanks next to a thinking marker or a call are the format's, and are dropped. All other text
    comes back: what only began like a call is content.
    """

    def __init__(self, expected: ExpectedReply, token_bytes: Callable[[int], bytes]) -> None:
        self.calls = 0
        self._expected = expected
        self._reader = Reader()
        self._events: list[Event] = []
        self._blanks: list[str] = []  # held back, in case a marker follows
        self._after_marker = False
        self._after_call = False
        self._has_content = False
        self._thought = expected.thinking is Thinking.OPEN
        self._counter = _ThoughtCounter(expected.thought_ends, token_bytes)
        self._machine = self._read_reply()

    @property
    def reasoning_tokens(self) -> int:
        """Of the ids that `feed` was given, with the markers."""
        return self._counter.count if self._thought else 0

    def feed(self, text: str, token_ids: Sequence[int] = ()) -> list[Event]:
        self._counter.add(token_ids)
        self._reader.feed(text)
        return self._advance()

    def finish(self) -> list[Event]:
        self._reader.end()
        return self._advance()

    def _advance(self) -> list[Event]:
        next(self._machine, None)
        events, self._events = self._events, []
        return events

    def _read_reply(self) -> Reading[None]:
        reader, expected = self._reader, self._expected
        if expected.reasoning_format and expected.thinking is not Thinking.OFF:
            yield from self._read_reasoning(expected.reasoning_format)
        calls = expected.tool_format
        if calls and calls.leading_openers:
            yield from reader.spaces()
            self._content()
            if (yield from reader.peek(*calls.leading_openers)):
                yield from self._read_calls(calls)
        self._content()
        while (yield from reader.pass_on(calls.openers if calls else (), self._content)):
            assert calls is not None
            yield from self._read_calls(calls)
        if not self._after_call and self._blanks:
            self._events.append(Content("".join(self._blanks)))

    def _read_reasoning(self, markers: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        if not (yield from reader.accept(markers.start)) and not self._thought:
            self._counter.stop()
            return
        reader.take()
        self._thought = self._after_marker = True
        ends = self._expected.thought_ends
        yield from reader.pass_on(ends, lambda _: self._write(Reasoning, hold=True))
        yield from reader.accept(markers.end)
        reader.take()
        self._blanks.clear()
        self._after_marker = True

    def _read_calls(self, calls: ToolFormat) -> Reading[None]:
        try:  # noqa: SIM105
            yield from calls.read(self._reader, self._expected.tools, self._call)
        except MalformedError:
            pass
        self._content()

    def _call(self, call: Call) -> None:
        assert self._expected.tool_format is not None
        arguments = _arguments_json(call)
        self._reader.take()
        self._after_call = True
        # Text on both sides of a call stays apart: one of the two runs of blanks is kept.
        self._after_marker = bool(self._blanks) or not self._has_content
        if self._expected.parallel or not self.calls:
            call_id = self._expected.tool_format.new_id()
            self._events.append(ToolCall(self.calls, call_id, call.name, arguments))
            self.calls += 1

    def _content(self, _: str = "") -> None:
        if self._write(Content, hold=self._expected.tool_format is not None):
            self._has_content, self._after_call = True, False

    def _write(self, kind: type[Content | Reasoning], hold: bool) -> bool:
        """Sends on what the reader has read, and says whether that made an event."""
        text = self._reader.take()
        if self._after_marker:
            text = text.lstrip()
        body = text.rstrip() if hold else text
        if body:
            blanks = "" if self._after_call and not self._has_content else "".join(self._blanks)
            self._events.append(kind(blanks + body))
            self._blanks.clear()
            self._after_marker = False
        if len(body) < len(text):
            self._blanks.append(text[len(body) :])
        return bool(body)


def _arguments_json(call: Call) -> str:
    try:
        call.name.encode()
        text = json.dumps(call.arguments, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):  # a set, an infinity, ...
        raise MalformedError from None
    # An escape may have named half a surrogate pair, which only an escape can carry.
    return text.encode(errors="backslashreplace").decode()


class _ThoughtCounter:
    """Counts tokens up to the one that completes an end marker."""

    def __init__(self, ends: tuple[str, ...], token_bytes: Callable[[int], bytes]) -> None:
        self.count = 0
        self._ends = [end.encode() for end in ends]  # emptied when the counting is over
        self._token_bytes = token_bytes
        self._tail = b""

    def add(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if not self._ends:
                return
            self.count += 1
            self._tail = self._tail[-max(map(len, self._ends)) :] + self._token_bytes(token_id)
            if any(end in self._tail for end in self._ends):
                self.stop()

    def stop(self) -> None:
        self._ends = []
