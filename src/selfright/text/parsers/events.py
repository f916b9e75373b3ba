"""What a reply is made of, in the order that the model wrote it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """Always whole: a part could not be taken back if the call were then cut off or malformed."""

    index: int
    id: str
    name: str
    arguments: str  # a JSON object


Event = Reasoning | Content | ToolCall
