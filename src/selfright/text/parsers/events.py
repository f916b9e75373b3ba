"""What a reply is made of, in the order that the model wrote it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A piece of a call. One that is cut off, or goes wrong once begun, has no last piece."""

    index: int
    id: str
    name: str
    arguments: str  # those of all its pieces make a JSON object
    first: bool = True
    last: bool = True


Event = Reasoning | Content | ToolCall


def joined_calls(events: Iterable[Event]) -> list[ToolCall]:
    """With each call's pieces made into one."""
    pieces: dict[int, list[ToolCall]] = {}
    for event in events:
        if isinstance(event, ToolCall):
            pieces.setdefault(event.index, []).append(event)
    if not pieces:
        return []
    return [
        replace(run[0], arguments="".join(piece.arguments for piece in run), last=run[-1].last)
        for run in pieces.values()
    ]
