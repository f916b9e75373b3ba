"""The parsers by name, their choice from a chat template, and plugins that add more."""

from __future__ import annotations

import importlib
import runpy
from typing import TypeVar

from selfright.protocol.errors import ConfigError
from selfright.text.parsers import deepseek, reasoning
from selfright.text.parsers.hermes import Hermes
from selfright.text.parsers.llama3_json import Llama3Json
from selfright.text.parsers.mistral import Mistral
from selfright.text.parsers.pythonic import Pythonic
from selfright.text.parsers.qwen3_coder import Qwen3Coder
from selfright.text.parsers.reasoning import ReasoningFormat
from selfright.text.parsers.tool_format import ToolFormat
from selfright.text.parsers.xlam import Xlam

_Format = TypeVar("_Format", bound=ToolFormat | ReasoningFormat)

# The last that recognises a template wins: the general come first, and plugins last of all.
TOOL_FORMATS: dict[str, type[ToolFormat]] = {
    "hermes": Hermes,
    "qwen3_coder": Qwen3Coder,
    "qwen3_xml": Qwen3Coder,
    "deepseek_v31": deepseek.DeepSeekV31,
    "deepseek_v3": deepseek.DeepSeekV3,
    "llama3_json": Llama3Json,
    "mistral": Mistral,
    "pythonic": Pythonic,
    "xlam": Xlam,
}
REASONING_FORMATS: dict[str, type[ReasoningFormat]] = {
    "qwen3": reasoning.Qwen3,
    "deepseek_r1": reasoning.DeepSeekR1,
    "deepseek_v3": reasoning.DeepSeekV3,
}


def register(kind: type[_Format]) -> type[_Format]:
    """A class decorator for plugins: adds a ToolFormat or a ReasoningFormat under its `name`."""
    if issubclass(kind, ToolFormat):
        TOOL_FORMATS[kind.name] = kind
    elif issubclass(kind, ReasoningFormat):
        REASONING_FORMATS[kind.name] = kind
    else:
        raise TypeError(f"{kind.__name__} is neither a ToolFormat nor a ReasoningFormat")
    return kind


def load_plugin(plugin: str) -> None:
    """Runs a Python file, or imports a module, that calls `register`."""
    try:
        if plugin.endswith(".py"):
            runpy.run_path(plugin, run_name="selfright_parser_plugin")
        else:
            importlib.import_module(plugin)
    except Exception as error:  # a plugin may fail in any way
        raise ConfigError(
            f"The parser plugin {plugin} could not be loaded: {type(error).__name__}: {error}. "
            "docs/tools-and-structured-output.md shows how to write one."
        ) from error


def tool_format_for(template: str, name: str | None = None) -> ToolFormat:
    """A template that shows no format gets Hermes, which models follow best when told of it."""
    return _choose(TOOL_FORMATS, template, name, "--tool-call-parser") or Hermes(template)


def reasoning_format_for(template: str, name: str | None = None) -> ReasoningFormat | None:
    return _choose(REASONING_FORMATS, template, name, "--reasoning-parser")


def _choose(
    formats: dict[str, type[_Format]], template: str, name: str | None, flag: str
) -> _Format | None:
    if not name:
        matches = (kind for kind in reversed(formats.values()) if kind.recognises(template))
        kind = next(matches, None)
    elif (kind := formats.get(name)) is None:
        raise ConfigError(
            f"{flag} {name} is unknown. Use one of {', '.join(sorted(formats))}, "
            "or leave the flag out to follow the chat template."
        )
    return None if kind is None else kind(template)
