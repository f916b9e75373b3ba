"""The schema that admits just what another does not, and whether two exclude each other."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from selfright.text.grammar.rewriting.document import (
    TYPES,
    Document,
    Inexpressible,
    any_of,
    checked,
    identity,
    types_of,
    values_of,
)

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_WITHOUT_OPPOSITE = {
    *("multipleOf", "pattern", "format", "items", "prefixItems", "additionalItems", "contains"),
    *("uniqueItems", "additionalProperties", "patternProperties", "propertyNames", "oneOf", "if"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems"),
    *("unevaluatedProperties", "$dynamicRef", "$recursiveRef", "$id", "id"),
}
_MOST_EXCLUDED_CHARACTERS = 1000
_DEEPEST_TAG = 4  # in nested objects


def negate(document: Document, schema: Any) -> Any:
    document.step()
    if isinstance(schema, bool):
        return not schema
    items = checked(schema, dict).items()
    return any_of([way for item in items for way in _ways_to_fail(document, *item)])


def _ways_to_fail(document: Document, keyword: str, value: Any) -> list[Any]:
    if keyword in _WITHOUT_OPPOSITE:
        raise Inexpressible
    if keyword in _OPPOSITE_BOUNDS:
        return [{"type": "number", _OPPOSITE_BOUNDS[keyword]: checked(value, int, float)}]
    if keyword[:3] in ("min", "max") and (counted := _COUNTED.get(keyword[3:])):
        count = int(checked(value, int, float))
        if keyword.startswith("max"):
            return [{"type": counted, f"min{keyword[3:]}": count + 1}]
        return [{"type": counted, f"max{keyword[3:]}": count - 1}] if count else []
    match keyword:
        case "type":
            names = types_of({"type": value})
            if "integer" in names and "number" not in names:
                raise Inexpressible
            return [{"type": name} for name in TYPES if name not in names]
        case "const":
            return _all_but([value])
        case "enum":
            return _all_but(checked(value, list))
        case "required":
            names = [checked(name, str) for name in checked(value, list)]
            return [{"type": "object", "properties": {name: False}} for name in names]
        case "properties":
            return [
                {"type": "object", "properties": {name: opposite}, "required": [name]}
                for name, member in checked(value, dict).items()
                if (opposite := negate(document, member)) is not False
            ]
        case "allOf":
            return [negate(document, member) for member in checked(value, list)]
        case "anyOf":
            return [{"allOf": [negate(document, member) for member in checked(value, list)]}]
        case "not":
            return [value]
        case "$ref":
            return [negate(document, document.follow(value))]
    return []  # an annotation


def _all_but(values: list[Any]) -> list[Any]:
    excluded = set(map(identity, values))
    ways: list[Any] = [{"type": ["array", "object"]}]
    ways += [{"enum": [each]} for each in (None, True, False) if identity(each) not in excluded]
    numbers = sorted({value for value in values if type(value) in (int, float)})
    for bounds in pairwise([None, *numbers, None]):
        named = zip(("exclusiveMinimum", "exclusiveMaximum"), bounds, strict=True)
        ways.append({"type": "number"} | {key: at for key, at in named if at is not None})
    texts = {value for value in values if isinstance(value, str)}
    return [*ways, {"type": "string"} | ({"pattern": _other_texts(texts)} if texts else {})]


def _other_texts(texts: set[str]) -> str:
    """Any other text stops at some prefix of these, or leaves them all there."""
    if sum(map(len, texts)) > _MOST_EXCLUDED_CHARACTERS:
        raise Inexpressible
    following: dict[str, str] = {}
    for text in sorted(texts):
        for end in range(len(text) + 1):
            following[text[:end]] = following.get(text[:end], "") + text[end : end + 1]
    options = []
    for prefix, characters in following.items():
        other = f"[^{_escaped(characters)}]" if characters else r"[\s\S]"
        options.append(rf"{_escaped(prefix)}({other}[\s\S]*){'' if prefix in texts else '?'}")
    return f"^({'|'.join(options)})$"


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)


def exclude_each_other(document: Document, one: Any, other: Any, depth: int = 0) -> bool:
    """By their types, their listed values or a required property. False if none of those tells."""
    first, second = document.conjuncts(one), document.conjuncts(other)
    common = set(TYPES)
    values: set[tuple[bool, Any]] | None = None
    for part in first + second:
        common &= {"number" if name == "integer" else name for name in types_of(part)}
        listed = values_of(part)
        if listed is not None and not any(isinstance(value, list | dict) for value in listed):
            own = set(map(identity, listed))
            values = own if values is None else values & own
    if not common or values == set():
        return True
    if common == {"object"} and depth < _DEEPEST_TAG:
        for name in (n for part in first + second for n in checked(part.get("required", []), list)):
            members = _member(first, checked(name, str)), _member(second, name)
            if exclude_each_other(document, *members, depth + 1):
                return True
    for parts, opposite in ((first, other), (second, one)):
        for branches in (part.get("anyOf") or part.get("oneOf") for part in parts):
            if branches and depth < _DEEPEST_TAG:
                rest = [_without_branches(part) for part in parts]
                narrowed = ({"allOf": [*rest, branch]} for branch in checked(branches, list))
                if all(exclude_each_other(document, n, opposite, depth + 1) for n in narrowed):
                    return True
    return False


def _without_branches(part: dict[str, Any]) -> dict[str, Any]:
    return {key: part[key] for key in part if key not in ("anyOf", "oneOf", "allOf", "$ref")}


def _member(parts: list[dict[str, Any]], name: str) -> dict[str, Any]:
    """Some of what they ask of the property."""
    asked = []
    for part in parts:
        if name in checked(part.get("properties", {}), dict):
            asked.append(part["properties"][name])
        elif "patternProperties" not in part:
            asked.append(part.get("additionalProperties", True))
    return {"allOf": asked}
