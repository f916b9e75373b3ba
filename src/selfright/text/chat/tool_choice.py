"""Which tools a reply may or must call, and what their arguments are held to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from selfright.protocol.errors import RequestError
from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.parameter_types import ANY, declared_names, parameter_types
from selfright.text.parsers.parameters import branches

_OPENS_AN_OBJECT = {
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
}
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolChoice:
    tools: dict[str, dict[str, Any]]  # the functions that may be called, by name
    required: bool
    parallel: bool
    narrowed: bool = False  # the prompt lists other tools too

    @property
    def enforced(self) -> bool:
        is_strict = any(tool.get("strict") for tool in self.tools.values())
        return self.required or self.narrowed or is_strict

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {name: tool.get("parameters") or _NO_PARAMETERS for name, tool in self.tools.items()}

    def enforced_schemas(self, grammar: Grammar) -> dict[str, dict[str, Any]]:
        """A tool that is neither strict nor required is held only to names and types."""
        schemas = {}
        for name, schema in self.schemas.items():
            grammar.parse(schema)
            if schema.get("type", "object") != "object":
                grammar.refuse(f"the parameters of {name} must have the type 'object'")
            if not (self.required or self.tools[name].get("strict")):
                schema = _names_and_types(schema)
            schemas[name] = _closed(schema | {"type": "object"})
        return schemas


def read_tool_choice(choice: Any, offered: list[dict[str, Any]], parallel: bool) -> ToolChoice:
    tools = {tool["function"]["name"]: tool["function"] for tool in offered}
    listed = len(tools)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list):
            _refuse("allowed_tools must hold a list of tools")
        tools = {name: tools[name] for name in (_named(t, tools) for t in allowed["tools"])}
        choice = allowed.get("mode")
    elif isinstance(choice, Mapping):
        name = _named(choice, tools)
        return ToolChoice({name: tools[name]}, required=True, parallel=False)
    if choice not in (None, "auto", "none", "required"):
        _refuse("it must be 'auto', 'none', 'required' or a named function")
    if choice == "required" and not tools:
        _refuse("it demands a call, but there are no tools")
    tools = {} if choice == "none" else tools
    return ToolChoice(tools, choice == "required", parallel, narrowed=0 < len(tools) < listed)


def _refuse(problem: str) -> NoReturn:
    raise RequestError(f"tool_choice is invalid: {problem}.", "tool_choice")


def _named(choice: Any, tools: Mapping[str, Any]) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        _refuse("it must name a function")
    if name not in tools:
        _refuse(f"it names the function {name[:100]!r}, which is not among the tools")
    return name


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema lets an object have any other members. No function takes unknown arguments."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    if _OPENS_AN_OBJECT & schema.keys() or any(str(name) not in properties for name in required):
        return schema
    return schema | {"additionalProperties": False}


def _names_and_types(schema: dict[str, Any]) -> dict[str, Any]:
    """Types stay, since some formats write a string differently from other values.

    So does `required`: parameters come in their order, and one that is passed over is lost.
    """
    names, required = declared_names(schema), schema.get("required")
    if not names and not isinstance(schema.get("properties"), dict):
        return {}

    def loosened(name: str) -> dict[str, Any]:
        types = [branch.get("type") for branch in branches(schema, name)]
        known = types and all(kind in _TYPES for kind in types)
        found = set(map(str, types)) if known else parameter_types(schema, name)
        return {} if found == ANY else {"type": sorted(found)}

    is_open = (
        "patternProperties" in schema or schema.get("additionalProperties", False) is not False
    )
    return {
        "properties": {name: loosened(name) for name in names},
        "required": [name for name in names if isinstance(required, list) and name in required],
        "additionalProperties": is_open,
    }
