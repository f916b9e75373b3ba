"""A chat template, rendered exactly as transformers renders it, within limits."""

from __future__ import annotations

import marshal
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from selfright.protocol.errors import RequestError
from selfright.system.bounded.attempt import current_attempt
from selfright.system.bounded.process import OutOfMemory, OutOfTime
from selfright.system.bounded.processes import run_bounded
from selfright.text.templates import sandbox

Message = dict[str, Any]
_T = TypeVar("_T")

# Put at the end of the last message, to find where it ends in the prompt. Its final space shows
# whether the template trims messages.
_OPEN_END = "SELFRIGHT_MESSAGE_CONTINUES "
_MIB = 1 << 20
_MAX_SOURCE = _MIB  # characters
_MOST_TIME_FACTOR = 15


@dataclass
class TemplateLimits:
    seconds: float = 2.0  # of CPU time, and as much again for each 256 KiB of messages


TEMPLATE_LIMITS = TemplateLimits()  # shared by the process


class TemplateLimitError(RequestError):
    """The template was stopped. Unlike a refusal of its own, this says nothing of the messages."""


class ChatTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > _MAX_SOURCE:
            raise TemplateLimitError(
                f"The chat template has {len(source)} characters; the limit is {_MAX_SOURCE}.",
                "chat_template",
            )
        self.source = source
        _within_limits(0, sandbox.check_syntax, source)

    def variables_read(self) -> set[str]:
        return _within_limits(0, sandbox.variables_read, self.source)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if not continue_final_message:
            return self._run(messages, tools, add_generation_prompt, variables)
        if add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true: the first "
                "continues the last message, and the second starts a new one.",
                "continue_final_message",
            )
        text = self._run(_with_open_end(messages), tools, False, variables)
        end = text.rfind(_OPEN_END.strip())
        if end < 0:
            raise RequestError(
                "continue_final_message is set, but the chat template drops the last message.",
                "continue_final_message",
            )
        return text[:end] if text.startswith(_OPEN_END, end) else text[:end].rstrip()

    def _run(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        context = {
            "documents": None,
            **variables,
            "messages": [_with_reasoning_aliases(message) for message in messages],
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        if current_attempt.get() is None and not _is_plain_data(context):
            # A Python program's own objects and functions may exist in no other process.
            return sandbox.render(self.source, context, sys.maxsize) or ""
        size = len(pickle.dumps(context))
        max_length = 16 * _MIB + 4 * size
        text = _within_limits(size, sandbox.render, self.source, context, max_length)
        if text is None:
            raise TemplateLimitError(
                f"The chat template wrote more than the limit of {max_length} characters.",
                "chat_template",
            )
        return text


@lru_cache(maxsize=16)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


def _within_limits(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """`size` is that of the messages, in bytes: the limits grow with it."""
    seconds = TEMPLATE_LIMITS.seconds * min(1 + size // (256 << 10), _MOST_TIME_FACTOR)
    memory = 128 * _MIB + 24 * size  # a text is copied often, at up to four bytes a character
    try:
        return run_bounded(function, *arguments, seconds=seconds, memory=memory)
    except OutOfTime:
        limit = f"{seconds:g} s (--chat-template-timeout)"
    except OutOfMemory:
        limit = f"{memory // _MIB} MiB of memory"
    raise TemplateLimitError(
        f"The chat template was stopped at the limit of {limit}.", "chat_template"
    )


def _is_plain_data(context: dict[str, Any]) -> bool:
    try:
        marshal.dumps(context)
    except ValueError:
        return False
    return True


def _with_open_end(messages: Sequence[Message]) -> list[Message]:
    content = messages[-1].get("content") if messages else None
    if isinstance(content, str):
        return [*messages[:-1], {**messages[-1], "content": content + _OPEN_END}]
    parts = list(content or ())
    for index in reversed(range(len(parts))):
        if "text" in parts[index]:
            parts[index] = {**parts[index], "text": parts[index]["text"] + _OPEN_END}
            return [*messages[:-1], {**messages[-1], "content": parts}]
    raise RequestError(
        "continue_final_message is set, but the last message has no text to continue.",
        "continue_final_message",
    )


def _with_reasoning_aliases(message: Message) -> Message:
    """Clients and templates disagree on what a message's reasoning is called."""
    for name in ("reasoning_content", "thinking", "reasoning"):
        if message.get(name) is not None:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message
