"""Which JSON types a tool's schema allows a parameter, however the schema says so."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from selfright.text.grammar.pointer import follow_reference

Types = frozenset[str]

ANY: Types = frozenset(("string", "number", "boolean", "null", "array", "object"))
_NONE: Types = frozenset()
_SYNONYMS = {
    **dict.fromkeys(("integer", "int", "float"), "number"),
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
# Strictly, these do not rule out other types. But they show which one is meant.
_IMPLIED = {
    "string": ("pattern", "minLength", "maxLength"),
    "array": ("items", "prefixItems"),
    "object": ("properties",),
}
_MAX_SCHEMAS = 256  # followed for one parameter: references may form a loop


def type_of(value: Any) -> str:
    return "null" if value is None else _SYNONYMS.get(type(value).__name__, "")


def parameter_types(tool: dict[str, Any], name: str) -> Types:
    walk = _Walk(tool)
    return walk.allowed(tool, lambda schema: walk.of_member(schema, name), _NONE) or ANY


def declared_names(tool: dict[str, Any]) -> list[str]:
    """In the schema's order."""
    names: dict[str, Any] = {}

    def note(schema: dict[str, Any]) -> Types:
        if isinstance(properties := schema.get("properties"), dict):
            names.update(properties)
        return ANY

    _Walk(tool).allowed(tool, note, ANY)
    return list(names)


class _Walk:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._left = _MAX_SCHEMAS

    def allowed(self, schema: Any, own: Callable[[dict[str, Any]], Types], silent: Types) -> Types:
        """`own` reads a schema's own keywords. An alternative that says nothing gives `silent`."""
        self._left -= 1
        if not isinstance(schema, dict) or self._left < 0:
            return ANY
        types = own(schema)
        target = follow_reference(self._root, str(schema.get("$ref", "")))
        for part in [*_listed(schema.get("allOf")), *([target] if target else ())]:
            types &= self.allowed(part, own, silent)
        conditional = [schema.get("then"), schema.get("else")] if "if" in schema else []
        for group in (schema.get("anyOf"), schema.get("oneOf"), conditional):
            found = [self.allowed(option, own, silent) for option in _listed(group)]
            types &= _union(silent if each == ANY else each for each in found) or ANY
        return types | {"null"} if schema.get("nullable") is True else types

    def of_member(self, schema: dict[str, Any], name: str) -> Types:
        properties, patterns = schema.get("properties"), schema.get("patternProperties")
        if isinstance(properties, dict) and name in properties:
            options = [properties[name]]
        else:
            by_pattern = list(patterns.items())[:_MAX_SCHEMAS] if isinstance(patterns, dict) else []
            options = [inner for pattern, inner in by_pattern if _may_match(pattern, name)]
            others = schema.get("additionalProperties", schema.get("unevaluatedProperties"))
            options = options or [others]
        return _union(self.allowed(option, _own_types, ANY) for option in options)


def _own_types(schema: dict[str, Any]) -> Types:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    stated = schema.get("type")
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    types = ANY & {_SYNONYMS.get(name, name) for name in names}
    if isinstance(values, list):
        types = (types or ANY) & set(map(type_of, values))
    return types or ANY & {k for k, words in _IMPLIED.items() if schema.keys() & words} or ANY


def _may_match(pattern: str, name: str) -> bool:
    """A client wrote the pattern, so it is tried only if it cannot take long."""
    repeats = sum(map(pattern.count, "*+?{"))
    if "(" in pattern or repeats > 2 or max(len(pattern), len(name)) > 64:
        return True
    try:
        return re.search(pattern, name) is not None
    except (re.error, OverflowError):
        return True


def _listed(value: Any) -> list[Any]:
    return value[:_MAX_SCHEMAS] if isinstance(value, list) else []


def _union(options: Iterable[Types]) -> Types:
    return _NONE.union(*options)
