"""Makes a deep schema shallow: llguidance's JSON reader stops short of our limit on depth."""

from __future__ import annotations

from typing import Any

READABLE_DEPTH = 120
_CUT_AT = 60
_HOLD_ONE = ("items", "additionalProperties")
_HOLD_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_A_DICT = ("properties", "patternProperties", "$defs", "definitions")


def flatten(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema, with its deep parts moved to $defs."""
    moved: list[Any] = [schema]

    def visit(node: Any, depth: int) -> Any:
        if not isinstance(node, dict):
            return node
        if depth >= _CUT_AT:
            moved.append(node)
            return {"$ref": f"#/$defs/moved-{len(moved) - 1}"}
        copy = dict(node)
        for keyword, value in node.items():
            if keyword in _HOLD_ONE:
                copy[keyword] = visit(value, depth + 1)
            elif keyword in _HOLD_A_LIST and isinstance(value, list):
                copy[keyword] = [visit(member, depth + 2) for member in value]
            elif keyword in _HOLD_A_DICT and isinstance(value, dict):
                copy[keyword] = {name: visit(member, depth + 2) for name, member in value.items()}
        return copy

    root, *parts = (visit(node, 0) for node in moved)  # the list grows while it is walked
    own = root["$defs"] if isinstance(root.get("$defs"), dict) else {}
    return {**root, "$defs": own | {f"moved-{n}": part for n, part in enumerate(parts, 1)}}
