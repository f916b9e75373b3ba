"""A schema document under analysis: where its references lead, and a limit on the work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from selfright.text.grammar.pointer import follow_reference

TYPES = ("null", "boolean", "number", "string", "array", "object")
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"),
    *("not", "if", "then", "else", "contains", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_HOLD_NAMED_SCHEMAS = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependencies"),
)
_MOST_STEPS = 200_000


class Inexpressible(Exception):
    """The keyword stays as it is, so llguidance refuses it by name."""


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._steps = 0
        # Under another $id, a reference means something else.
        self.has_one_base = True
        map_subschemas(root, self._look_for_bases)

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Inexpressible

    def follow(self, reference: Any) -> Any:
        self.step()
        target = follow_reference(self._root, checked(reference, str))
        if target is None or not self.has_one_base:
            raise Inexpressible
        return target

    def conjuncts(self, schema: Any) -> list[dict[str, Any]]:
        """It, and all that it includes through allOf and $ref."""
        self.step()
        if isinstance(schema, bool):
            return [] if schema else [{"enum": []}]
        included = list(checked(checked(schema, dict).get("allOf", []), list))
        if "$ref" in schema:
            included.append(self.follow(schema["$ref"]))
        return [schema, *(part for each in included for part in self.conjuncts(each))]

    def _look_for_bases(self, schema: Any) -> None:
        if isinstance(schema, dict):
            self.has_one_base &= "$id" not in schema and "id" not in schema
            map_subschemas(schema, self._look_for_bases)


def map_subschemas(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = list(map(change, value)) if type(value) is list else change(value)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(member) for name, member in value.items()}
    return changed


def checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise Inexpressible
    return value


def types_of(schema: dict[str, Any]) -> list[str]:
    named = schema.get("type", list(TYPES))
    names = [named] if isinstance(named, str) else checked(named, list)
    if not all(name in (*TYPES, "integer") for name in names):
        raise Inexpressible
    return names


def values_of(schema: dict[str, Any]) -> list[Any] | None:
    """It admits no values but these, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    if "enum" in schema:
        return list(checked(schema["enum"], list))
    if "anyOf" in schema:
        options = checked(schema["anyOf"], list)
        lists = [values_of(o) if isinstance(o, dict) else None for o in options]
        return None if None in lists else [value for each in lists for value in each or ()]
    return [True, False] if schema.get("type") == "boolean" else None


def identity(value: Any) -> tuple[bool, Any]:
    """Of a scalar, as JSON compares them: 1 is 1.0, and is not true."""
    if isinstance(value, list | dict):
        raise Inexpressible
    return isinstance(value, bool), value


def any_of(options: list[Any]) -> Any:
    options = [option for option in options if option is not False]
    return {"anyOf": options} if len(options) > 1 else next(iter(options), False)


def if_of_type(name: str, schema: Any) -> Any:
    """Holds values of one type to the schema, and lets all others pass."""
    others = {"type": [other for other in TYPES if other != name]}
    return any_of([others, {"type": name, "allOf": [schema]}])
