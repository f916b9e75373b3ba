"""The columns that a JSON schema's fields become."""

from __future__ import annotations

from typing import Any

from selfright.batch.tables.table import Int64, Kind

_BY_NAME = {"string": str, "boolean": bool, "integer": Int64, "number": float}
_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_MOST_STEPS = 8  # through references and alternatives, which may go round


def field_kinds(schema: dict[str, Any]) -> dict[str, Kind] | None:
    """None unless every reply is an object whose fields the schema lists."""
    fields = schema.get("properties")
    if schema.get("type", "object") != "object" or not isinstance(fields, dict) or not fields:
        return None
    return {name: kind_of(field, schema) for name, field in fields.items()}


def kind_of(schema: Any, root: dict[str, Any]) -> Kind:
    """Any, which is kept as JSON, unless it is one kind of scalar or a list of one."""
    forms = [
        form for form in _alternatives(schema, root, _MOST_STEPS) if form.get("type") != "null"
    ]
    if len(forms) == 1 and forms[0].get("type") == "array" and "prefixItems" not in forms[0]:
        item = _scalar_kind(_alternatives(forms[0].get("items"), root, _MOST_STEPS))
        return Any if item is Any else list[item]  # type: ignore[valid-type]
    return _scalar_kind(forms)


def _scalar_kind(forms: list[dict[str, Any]]) -> Kind:
    names = {str(form.get("type")) for form in forms}
    if names == {"integer", "number"}:
        return float
    return _BY_NAME.get(names.pop(), Any) if len(names) == 1 else Any


def _alternatives(schema: Any, root: dict[str, Any], steps: int) -> list[dict[str, Any]]:
    """Schemas with one `type` each, or none, of which a value meets one."""
    if not isinstance(schema, dict) or not steps:
        return [{}]
    if isinstance(kind := schema.get("type"), str | list):
        return [schema | {"type": each} for each in ([kind] if isinstance(kind, str) else kind)]
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [{"type": _NAMES.get(type(value))} for value in values]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root if reference.startswith("#/") else None
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _alternatives(target, root, steps - 1)
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return [form for each in options for form in _alternatives(each, root, steps // 2)]
    return [{}]
