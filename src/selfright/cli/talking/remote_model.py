"""A model on any OpenAI-compatible server."""

from __future__ import annotations

from typing import Any

from selfright.bench.openai_client import OpenAIClient
from selfright.cli.talking.model import Messages, Piece, Reply


class RemoteModel:
    def __init__(
        self,
        client: OpenAIClient,
        name: str | None,
        sampling: dict[str, Any],
        template_kwargs: dict[str, Any] | None,
    ) -> None:
        self.name = name or next(iter(client.models()))
        self._client = client
        self._body = {"model": self.name, **sampling}
        self._variables = {"chat_template_kwargs": template_kwargs} if template_kwargs else {}

    def wait_ready(self, chats: bool) -> None:
        pass

    def chat(self, messages: Messages) -> Reply:
        body = self._body | self._variables | {"messages": messages}
        for chunk in self._client.stream("chat/completions", body):
            for choice in chunk["choices"]:
                delta = choice.get("delta") or {}
                thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                yield Piece(delta.get("content") or "", thought, choice.get("finish_reason"))

    def complete(self, prompt: str, suffix: str | None) -> Reply:
        body = self._body | {"prompt": prompt} | ({"suffix": suffix} if suffix else {})
        for chunk in self._client.stream("completions", body):
            for choice in chunk["choices"]:
                yield Piece(choice.get("text") or "", "", choice.get("finish_reason"))

    def close(self) -> None:
        pass
