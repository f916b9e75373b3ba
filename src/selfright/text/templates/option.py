"""Reads --chat-template, and refuses at the start what could never carry a chat."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfright.protocol.errors import ConfigError, RequestError
from selfright.text.templates.template import TemplateLimitError, compile_template

_GO_ACTION = re.compile(r"\{\{-?\s*(?:(?:if|range|with)\s+)?[.$][A-Za-z]|\{\{-?\s*end\s*-?\}\}")
_CODE_FENCE = re.compile(r"```\w*\n.*\n```", re.DOTALL)
_ASSIGNMENT = re.compile(r"""(?i)chat_template\w*['"]?\s*[:=]\s*(?:[|>][-+]?\s|r?['"(])""")
_GIVEN = ("messages", "tools", "documents", "add_generation_prompt")
_WORDS = "probe_words"
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def read_template_option(option: str, variables: Mapping[str, Any]) -> str | dict[str, str]:
    """A template, or several by name. `variables` are the tokenizer's special tokens."""
    text = option if "{{" in option or "{%" in option else _read_file(option)
    templates = _unwrapped(text)
    for name, source in templates.items():
        if name in ("default", "tool_use"):  # others may take something else than a chat
            _check(source, variables)
    return templates["default"] if list(templates) == ["default"] else templates


def _read_file(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--chat-template is neither a Jinja template nor a file that can be read: {error}."
        ) from error


def _unwrapped(text: str) -> dict[str, str]:
    """chat_template.json and tokenizer_config.json hold templates. So does a quoted string."""
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        _refuse_other_wrappers(text, error)
        return {"default": text}
    if isinstance(document, dict) and "chat_template" not in document and "messages" in text:
        return {"default": text}  # such as {"text": "{{ messages[0].content }}"}
    held = document.get("chat_template") if isinstance(document, dict) else document
    if isinstance(held, list) and all(isinstance(entry, dict) for entry in held):
        held = {entry.get("name"): entry.get("template") for entry in held}
    templates: dict[Any, Any] = held if isinstance(held, dict) else {"default": held}
    if not templates or not all(isinstance(t, str) for pair in templates.items() for t in pair):
        raise ConfigError("--chat-template is JSON that holds no chat_template.")
    return templates


def _refuse_other_wrappers(text: str, as_json: Exception) -> None:
    """Such text is valid Jinja too, and its wrapper would be in every prompt."""
    advice = "Give the Jinja alone, or a chat_template.json."
    if _CODE_FENCE.fullmatch(text.strip()):
        raise ConfigError(f"--chat-template is inside a Markdown code fence. {advice}")
    before_jinja = re.split(r"\{[{%#]", text, maxsplit=1)[0]
    if '"chat_template"' in text and re.search(r'(?m)^\s*(\{\s*"|"chat_template")', before_jinja):
        raise ConfigError(f"--chat-template is JSON that cannot be read: {as_json}.") from None
    if _ASSIGNMENT.search(before_jinja):
        raise ConfigError(f"--chat-template looks like YAML or Python around a template. {advice}")


def _check(source: str, variables: Mapping[str, Any]) -> None:
    try:
        template = compile_template(source)
    except RequestError as error:
        advice = ""
        if _GO_ACTION.search(source):
            advice = " It looks like a Go template, as Ollama uses: give the model's Jinja one."
        raise ConfigError(f"--chat-template: {str(error).rstrip('.')}.{advice}") from None
    contents = (_WORDS, [{"type": "text", "text": _WORDS}])
    conversations: list[list[dict[str, Any]]] = [
        [{"role": role, "content": content} for role in roles]
        for roles in (["user"], ["system", "user"], ["query", "document"])  # last, a reranker's
        for content in contents
    ]
    failures = []
    for tools in (None, [_TOOL]):
        for messages in conversations:
            try:
                if _WORDS in template.render(messages, tools, True, False, variables).lower():
                    return
            except TemplateLimitError as error:
                raise ConfigError(f"--chat-template: {error}") from None
            except RequestError as error:
                failures.append(error)
    if len(failures) < 2 * len(conversations):
        raise ConfigError(
            "--chat-template never prints a message. It must be Jinja that reads `messages`, "
            "and writes each one's `content`."
        )
    # One that reads variables of its own may only be waiting for chat_template_kwargs.
    read = template.variables_read()
    if "messages" not in read or read <= {*variables, *_GIVEN}:
        raise ConfigError(f"--chat-template fails even on one message from a user. {failures[0]}")
