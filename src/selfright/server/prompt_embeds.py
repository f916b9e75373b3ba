"""Embeddings in a completion or a chat, which come as base64 of what `torch.save` writes."""

from __future__ import annotations

import base64
import re
import secrets
from typing import Any

from selfright.frontend.requests.prompt_embeds import FIELD, EmbeddedPrompt, as_rows
from selfright.ops.matrices import Floats
from selfright.protocol.errors import RequestError
from selfright.server.bodies import Object
from selfright.server.service import Service
from selfright.text.tokenization.control_tokens import cut
from selfright.weights.files.pickles import read_lone_tensor


def decoded(data: object, param: str) -> Floats:
    try:
        if not isinstance(data, str):
            raise ValueError("it is not a string")
        return as_rows(read_lone_tensor(base64.b64decode(data, validate=True)))
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(
            f"{param} must be base64 of one tensor that torch.save wrote: {str(error)[:200]}.",
            param,
        ) from None


class ChatEmbeddings:
    """Each part goes through the template as a mark, and takes that mark's place afterwards."""

    def __init__(self, messages: list[Object]) -> None:
        self._mark = f"{secrets.randbits(96):030}"  # digits pass through a template's filters
        self.blocks: list[Floats] = []
        self.messages = [self._marked(each, f"messages[{at}]") for at, each in enumerate(messages)]

    def prompt(self, service: Service, text: str, add_special_tokens: bool) -> EmbeddedPrompt:
        def encode(start: int, stop: int) -> list[int]:
            is_first = add_special_tokens and not start
            return service.tokenize(cut(text, start, stop), is_first, "messages")

        marks = list(re.finditer(rf"{self._mark}(\d+?){self._mark}", text))
        if sorted(int(mark[1]) for mark in marks) != list(range(len(self.blocks))):
            raise RequestError(
                f"The chat template leaves out or repeats a part of the type {FIELD}.", "messages"
            )
        runs: list[list[int] | Floats] = []
        done = 0
        for mark in marks:
            runs += [encode(done, mark.start()), self.blocks[int(mark[1])]]
            done = mark.end()
        return EmbeddedPrompt([*runs, encode(done, len(text))])

    def _marked(self, message: Object, where: str) -> Object:
        changed: Object = {
            name: self._mark_for(message[name], f"{where}.{name}")
            for name in ("reasoning", "reasoning_content")
            if _is_embeddings(message.get(name))
        }
        if isinstance(parts := message.get("content"), list) and any(map(_is_embeddings, parts)):
            changed["content"] = [
                {"type": "text", "text": self._mark_for(part, f"{where}.content[{at}]")}
                if _is_embeddings(part)
                else part
                for at, part in enumerate(parts)
            ]
        return message | changed if changed else message

    def _mark_for(self, part: Object, where: str) -> str:
        self.blocks.append(decoded(part.get("data"), f"{where}.data"))
        return f"{self._mark}{len(self.blocks) - 1}{self._mark}"


def _is_embeddings(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == FIELD
