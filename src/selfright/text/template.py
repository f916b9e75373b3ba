"""A chat template, rendered in Jinja's sandbox exactly as transformers renders it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from selfright.errors import RequestError

Message = dict[str, Any]

# Put at the end of the last message, to find where it ends in the prompt. Its final space shows
# whether the template trims messages.
_OPEN_END = "SELFRIGHT_MESSAGE_CONTINUES "
_MAX_REASON = 500  # characters: a template's complaint may quote the whole conversation


class ChatTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self._compiled = _ENVIRONMENT.from_string(source)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", None)
            raise RequestError(
                f"The chat template is not valid Jinja{f' (line {line})' if line else ''}: {error}",
                "chat_template",
            ) from None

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
        try:
            return self._compiled.render(context)
        except Exception as error:  # a template is a program, and may fail in any way
            kind = "" if type(error) is TemplateError else f"{type(error).__name__}: "
            raise RequestError(
                f"The chat template rejected these messages: {kind}{str(error)[:_MAX_REASON]}",
                "messages",
            ) from error


@lru_cache(maxsize=16)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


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


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
