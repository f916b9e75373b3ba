"""Finds a $ref that leads only back to itself.

llguidance accepts such a schema, and then allows no token once the output reaches that place.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from selfright.text.grammar.pointer import follow_reference

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMAS = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_NAMED_SCHEMAS = ("properties", "patternProperties")


def circular_reference(root: dict[str, Any]) -> str | None:
    """In linear time: a schema is grounded once all that it stands for is, or one alternative."""
    lacking: dict[int, int] = {}  # by the id of a schema or a list of alternatives
    dependants: defaultdict[int, list[int]] = defaultdict(list)
    references: dict[int, str] = {}
    unseen: list[Any] = [root]
    while unseen:
        schema = unseen.pop()
        if id(schema) in lacking:
            continue
        # Under another $id, a reference means something else: that is left to the compiler.
        if not isinstance(schema, dict) or ("$id" in schema and schema is not root):
            lacking[id(schema)] = 0
            continue
        needs = _listed(schema, "allOf")[:]
        if isinstance(reference := schema.get("$ref"), str):
            references[id(schema)] = reference
            needs.append(follow_reference(root, reference))
        unseen += needs + _subschemas(schema)
        for alternatives in filter(None, (_listed(schema, key) for key in ("anyOf", "oneOf"))):
            needs.append(alternatives)
            lacking[id(alternatives)] = 1
            for alternative in alternatives:
                dependants[id(alternative)].append(id(alternatives))
        lacking[id(schema)] = len(needs)
        for need in needs:
            dependants[id(need)].append(id(schema))

    grounded = [node for node, count in lacking.items() if not count]
    while grounded:
        for dependant in dependants.pop(grounded.pop(), ()):
            lacking[dependant] -= 1
            if not lacking[dependant]:
                grounded.append(dependant)
    return next((text for node, text in references.items() if lacking[node] > 0), None)


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _subschemas(schema: dict[str, Any]) -> list[Any]:
    found = [schema[keyword] for keyword in _ONE_SCHEMA if isinstance(schema.get(keyword), dict)]
    for keyword in _SCHEMAS:
        found += _listed(schema, keyword)
    for keyword in _NAMED_SCHEMAS:
        if isinstance(schema.get(keyword), dict):
            found += schema[keyword].values()
    return found
