"""How much of one choice a client has been sent, counted so that chunking does not matter."""

from __future__ import annotations

from dataclasses import replace
from zlib import crc32

import msgspec

from selfright.server.generation import Delta
from selfright.text.parsers.events import Event, ToolCall


class Position(msgspec.Struct, array_like=True):
    """Tokens and text are counted apart, since text lags behind while it may become a marker."""

    tokens: int = 0
    characters: int = 0
    token_checksum: int = 0
    text_checksum: int = 0
    finished: bool = False

    def advance(self, delta: Delta) -> None:
        self.tokens += len(delta.token_ids)
        for token in delta.token_ids:
            self.token_checksum = crc32(token.to_bytes(4, "little"), self.token_checksum)
        for event in delta.events:
            text = _spelling(event)
            self.characters += len(text)
            self.text_checksum = crc32(text.encode(), self.text_checksum)
        self.finished = delta.finish_reason is not None

    def has_reached(self, other: Position) -> bool:
        is_as_long = self.tokens >= other.tokens and self.characters >= other.characters
        return self.finished or (is_as_long and not other.finished)

    def split(self, choice: Delta) -> tuple[Delta, Delta]:
        """A choice from its start, as what comes before this position and what comes after."""
        if self.finished:
            return choice, Delta(choice.prompt, choice.index)
        count = self.tokens
        before = Delta(choice.prompt, choice.index, [], choice.token_ids[:count])
        before.logprobs = choice.logprobs[:count]
        after = replace(
            choice, events=[], token_ids=choice.token_ids[count:], logprobs=choice.logprobs[count:]
        )
        left = self.characters
        for event in choice.events:
            length = len(_spelling(event))
            if left >= length:
                before.events.append(event)
            elif left > 0:
                head, tail = _split_event(event, length - left)
                before.events.append(head)
                after.events.append(tail)
            else:
                after.events.append(event)
            left -= length
        return before, after


def _spelling(event: Event) -> str:
    if not isinstance(event, ToolCall):
        return event.text
    return f"\0{event.name}\0{event.arguments}" if event.first else event.arguments


def _split_event(event: Event, tail: int) -> tuple[Event, Event]:
    if not isinstance(event, ToolCall):
        return replace(event, text=event.text[:-tail]), replace(event, text=event.text[-tail:])
    return (
        replace(event, arguments=event.arguments[:-tail], last=False),
        replace(event, arguments=event.arguments[-tail:], first=False),
    )
