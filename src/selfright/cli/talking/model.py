"""A model as the terminal sees it: a question goes in, and a reply comes out in pieces."""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple, Protocol

Messages = list[dict[str, str]]


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None


Reply = Generator[Piece, None, None]  # closing it stops the model


class Model(Protocol):
    name: str

    def wait_ready(self, chats: bool) -> None:
        """Raises if it could never answer."""

    def chat(self, messages: Messages) -> Reply: ...

    def complete(self, prompt: str, suffix: str | None) -> Reply: ...

    def close(self) -> None: ...
