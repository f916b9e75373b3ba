"""A tool's parameters one by one, for the formats that do not write them as a JSON object."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from selfright.text.grammar.builder import Grammar
from selfright.text.grammar.pointer import follow_reference
from selfright.text.parsers.parameter_types import Types, type_of
from selfright.text.parsers.reader import MalformedError
from selfright.text.parsers.tool_format import strict_json

ANY_STRING, NULL = {"type": "string"}, {"type": "null"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OBJECT_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}
_LOCAL_REFERENCE = re.compile(r'(?<!\\)"\$ref": "#(?=[/"])')
_WHOLE_PATTERN = re.compile(r"\^(\(\?:.+\))\$", re.S)
_ANCHOR = re.compile(r"(?<![\\\[])\^|(?<!\\)\$")
_JSON_NAMES = {"true": True, "false": False, "null": None}
_MAX_BRANCHES = 64  # followed through $ref and anyOf, which may form a loop


def each_parameter(grammar: Grammar, tool: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """Each parameter's name, its own whole schema, and whether it is required."""
    if others := sorted(tool.keys() - _OBJECT_KEYWORDS - _ANNOTATIONS):
        grammar.refuse(f"this model's format for calls does not support {others} on `parameters`")
    properties, required = tool.get("properties", {}), tool.get("required", [])
    if not isinstance(properties, dict):
        grammar.refuse("`properties` must be an object")
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        grammar.refuse("`required` must be a list of names")
    needed = set(required)
    undeclared = {n: tool.get("additionalProperties", {}) for n in required if n not in properties}
    for name, schema in (properties | undeclared).items():
        if _LOCAL_REFERENCE.search(json.dumps(schema)):  # it needs the tool's schema beside it
            whole = json.dumps({"allOf": [schema], "$defs": {"tool": tool}})
            schema = json.loads(_LOCAL_REFERENCE.sub(r"\g<0>/$defs/tool", whole))
        yield name, schema, name in needed


def branches(tool: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """The alternatives that a parameter's schema allows, without their annotations."""
    properties = tool.get("properties")
    pending: list[Any] = [properties.get(name) if isinstance(properties, dict) else None]
    found: list[dict[str, Any]] = []
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        given = pending.pop()
        schema = given if isinstance(given, dict) else {}
        keywords = schema.keys() - _ANNOTATIONS
        if keywords == {"$ref"}:
            pending.append(follow_reference(tool, str(schema["$ref"])))
        elif (options := _options(schema, keywords)) is not None:
            pending += options
        elif "type" in keywords and isinstance(schema["type"], list):
            pending += [schema | {"type": kind} for kind in schema["type"]]
        else:
            found.append({keyword: schema[keyword] for keyword in keywords})
    return [{}]


def _options(schema: dict[str, Any], keywords: set[str]) -> list[Any] | None:
    """Of a schema that is nothing but a choice among others."""
    if len(keywords) == 1 and isinstance(options := schema[keyword := min(keywords)], list):
        is_choice = keyword in ("anyOf", "oneOf") or (keyword == "allOf" and len(options) == 1)
        return options if is_choice else None
    return None


def listed_strings(allowed: list[dict[str, Any]]) -> list[str]:
    """The values of a parameter that is nothing but a choice among strings (or null)."""
    values: list[Any] = []
    for branch in allowed:
        listed = [branch["const"]] if "const" in branch else branch.get("enum")
        if branch != NULL:
            if len(branch.keys() - {"type"}) > 1 or not isinstance(listed, list):
                return []
            values += listed if branch.get("type", "string") == "string" else [None]
    return values if all(isinstance(value, str) for value in values) else []


def is_any_string(allowed: list[dict[str, Any]]) -> bool:
    return ANY_STRING in allowed and all(branch in (ANY_STRING, NULL) for branch in allowed)


def whole_pattern(allowed: list[dict[str, Any]]) -> str | None:
    """Of a parameter that is only a string held to ^(?:...)$, as a custom tool's input is."""
    if len(allowed) != 1 or allowed[0] != ANY_STRING | {"pattern": allowed[0].get("pattern")}:
        return None
    found = _WHOLE_PATTERN.fullmatch(str(allowed[0]["pattern"]))
    return found[1] if found and not _ANCHOR.search(found[1]) else None


def is_never_quoted(allowed: list[dict[str, Any]]) -> bool:
    return is_any_string(allowed) or whole_pattern(allowed) is not None


def typed_value(text: str, allowed: list[dict[str, Any]], types: Types) -> Any:
    """What a value means that was written with no quotes."""
    if text in listed_strings(allowed):
        return text
    if is_never_quoted(allowed):
        return None if NULL in allowed and text in ("null", "None") else text
    is_boolean = "string" not in types and text.strip().lower() in ("true", "false")
    try:
        value = read_literal(text.lower() if is_boolean else text)
        strict_json(value)
    except MalformedError:
        return text
    return text if "string" in types and type_of(value) not in types else value


def read_literal(text: str) -> Any:
    """A value in JSON or in Python's notation: models mix the two."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():  # about escapes such as "\d"
            warnings.simplefilter("ignore")
            tree = ast.parse(text.strip(), mode="eval")
        return ast.literal_eval(_JsonNames().visit(tree))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise MalformedError from None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node
