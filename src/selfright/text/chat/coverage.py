"""Finds what a chat template leaves out of a conversation.

The conversation is rendered once more, with a numbered tag in the place of each thing that the
model should read. Searching the real prompt would not do: templates trim and escape their texts.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from selfright.text.chat.conversation import ROLES, text_part
from selfright.text.templates.template import Message

_TAG = re.compile(r"7309(\d{8})9037")


class Piece(NamedTuple):
    kind: Literal["role", "name", "text", "text beside calls", "call", "document", "tool"]
    at: int  # the index of its message or document


class TaggedChat:
    def __init__(
        self, turns: Sequence[Message], documents: Sequence[Any], template_source: str
    ) -> None:
        self._pieces: list[Piece] = []
        self._named_roles = {*ROLES, *re.findall(r"""(?<=["'])[\w-]+(?=["'])""", template_source)}
        self.turns = [self._turn(turn, index) for index, turn in enumerate(turns)]
        self.documents = [self._document(each, index) for index, each in enumerate(documents)]

    @property
    def roles(self) -> list[Piece]:
        """Those that the template does not name."""
        return [piece for piece in self._pieces if piece.kind == "role"]

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Some templates show tools only in a turn that this conversation lacks."""
        return tool | {"function": tool["function"] | {"name": self._tag("tool", 0)}}

    def missing_from(self, rendered: str) -> list[Piece]:
        shown = set(map(int, _TAG.findall(rendered)))
        return [piece for number, piece in enumerate(self._pieces) if number not in shown]

    def _tag(self, kind: Any, index: int) -> str:
        self._pieces.append(Piece(kind, index))
        return f"7309{len(self._pieces) - 1:08}9037"

    def _document(self, value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {key: self._document(inner, index) for key, inner in value.items()}
        return self._tag("document", index) if value and isinstance(value, str) else value

    def _turn(self, turn: Message, index: int) -> Message:
        tagged = dict(turn)
        # A template that does not name a role must print it, or it takes it for another.
        if turn["role"] not in self._named_roles:
            tagged["role"] = self._tag("role", index)
        if turn.get("name") and turn["role"] != "tool":
            tagged["name"] = self._tag("name", index)
        kind = "text beside calls" if "tool_calls" in turn else "text"
        tagged["content"] = [
            text_part(self._tag(kind, index)) if part.get("text", "").strip() else part
            for part in turn["content"]
        ]
        if "tool_calls" in turn:
            tagged["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": self._arguments(index)}}
                for call in turn["tool_calls"]
            ]
        return tagged

    def _arguments(self, index: int) -> dict[str, str]:
        return {"a": self._tag("call", index)}
