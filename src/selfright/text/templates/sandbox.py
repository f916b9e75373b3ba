"""Jinja's sandbox, set up as transformers sets it up. A bounded child process runs this."""

from __future__ import annotations

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from selfright.protocol.errors import RequestError

_MAX_REASON = 500  # characters: a template's complaint may quote the whole conversation


def check_syntax(source: str) -> None:
    _compiled(source)


def variables_read(source: str) -> set[str]:
    return meta.find_undeclared_variables(_ENVIRONMENT.parse(source))


def render(source: str, context: dict[str, Any], max_length: int) -> str | None:
    """None if the text is longer than `max_length`."""
    template = _compiled(source)
    try:
        text = template.render(context)
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and may fail in any way
        kind = "" if type(error) is TemplateError else f"{type(error).__name__}: "
        raise RequestError(
            f"The chat template rejected these messages: {kind}{str(error)[:_MAX_REASON]}",
            "messages",
        ) from error
    return text if len(text) <= max_length else None


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    try:
        return _ENVIRONMENT.from_string(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
        line = f" (line {number})" if (number := getattr(error, "lineno", None)) else ""
        raise RequestError(
            f"The chat template is not valid Jinja{line}: {str(error)[:_MAX_REASON]}",
            "chat_template",
        ) from None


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
