"""Replaces each keyword that llguidance lacks with a further member of its schema's allOf.

Every subschema that stays keeps its place and meaning, so a $ref finds the same or nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, permutations
from typing import Any

from selfright.text.grammar.rewriting.document import (
    Document,
    Inexpressible,
    any_of,
    checked,
    identity,
    if_of_type,
    map_subschemas,
    types_of,
    values_of,
)
from selfright.text.grammar.rewriting.negation import exclude_each_other, negate
from selfright.text.grammar.rewriting.strings import (
    KEY_FORMATS,
    WITHOUT_LOOK_AHEAD,
    format_constraint,
)
from selfright.text.grammar.rewriting.unevaluated import unevaluated

_Schema = dict[str, Any]
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_ANNOTATIONS = ("deprecated", "contentSchema", "$vocabulary", "discriminator")
_COMPANIONS = {"if": ("then", "else"), "contains": ("minContains", "maxContains")}
_NOT_FOR_KEYS = {"anyOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef"}
_MOST_ARRANGEMENTS = 2000  # of unique items: all those of six values


def rewrite(schema: _Schema) -> _Schema:
    rewritten: _Schema = _rewrite(Document(schema), schema)
    return rewritten


def _rewrite(document: Document, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept, added = dict(schema), []
    for keyword in filter(_RULES.__contains__, schema):
        # A reference that leads back to where it stands is followed until the stack ends.
        with suppress(Inexpressible, RecursionError, OverflowError, ValueError):
            document.step()
            added.append(_rewrite(document, _RULES[keyword](document, schema, keyword)))
            del kept[keyword]
    for keyword, companions in _COMPANIONS.items():
        if keyword not in kept:
            kept = {key: value for key, value in kept.items() if key not in companions}
    for keyword in _COUNTS:
        if isinstance(kept.get(keyword), float) and kept[keyword].is_integer():
            kept[keyword] = int(kept[keyword])
    kept = map_subschemas(kept, partial(_rewrite, document))
    added = [constraint for constraint in added if constraint is not True]
    if added:
        own = kept.get("allOf", [])
        kept["allOf"] = [*own, *added] if isinstance(own, list) else own
    return kept


def _if(document: Document, schema: _Schema, keyword: str) -> Any:
    condition, then, otherwise = schema["if"], schema.get("then", True), schema.get("else", True)
    if then is True:
        return otherwise is True or any_of([condition, otherwise])
    unmet = {"allOf": [negate(document, condition), otherwise]}
    return any_of([{"allOf": [condition, then]}, unmet])


def _dependencies(document: Document, schema: _Schema, keyword: str) -> Any:
    rules = []
    for name, needed in checked(schema[keyword], dict).items():
        needed = {"required": needed} if isinstance(needed, list) else needed
        present = {"type": "object", "required": [name], "allOf": [needed]}
        rules.append(any_of([{"properties": {name: False}}, present]))
    return {"allOf": rules} if rules else True


def _contains(document: Document, schema: _Schema, keyword: str) -> Any:
    wanted, least, most = (
        schema["contains"],
        schema.get("minContains", 1),
        schema.get("maxContains"),
    )
    if wanted is True or wanted == {}:
        return {"minItems": least} | ({} if most is None else {"maxItems": most})
    if least == 0 and most in (None, 0):
        return most is None or {"items": negate(document, wanted)}
    raise Inexpressible


def _unique_items(document: Document, schema: _Schema, keyword: str) -> Any:
    most = checked(schema.get("maxItems", _MOST_ARRANGEMENTS), int, float)
    if not checked(schema[keyword], bool) or most <= 1 or "array" not in types_of(schema):
        return True
    lists = map(values_of, document.conjuncts(schema.get("items", True)))
    values = next((each for each in lists if each is not None), None)
    if values is None or "prefixItems" in schema:
        raise Inexpressible
    values = list({identity(value): value for value in values}.values())
    lengths = range(min(int(most), len(values)) + 1)
    arrangements = chain.from_iterable(permutations(values, length) for length in lengths)
    arrays = list(map(list, islice(arrangements, _MOST_ARRANGEMENTS + 1)))
    if len(arrays) > _MOST_ARRANGEMENTS:
        raise Inexpressible
    return if_of_type("array", {"enum": arrays})


def _property_names(document: Document, schema: _Schema, keyword: str) -> Any:
    parts = document.conjuncts(schema[keyword])
    limits: list[_Schema] = []
    for part in parts:
        if part.keys() & _NOT_FOR_KEYS or {"enum", "const"} <= part.keys():
            raise Inexpressible
        names = values_of(part) if "string" in types_of(part) else []
        if names is not None:
            limits.append({"properties": {name: True for name in names if isinstance(name, str)}})
    patterns = [pattern for part in parts for pattern in _key_patterns(part)]
    if len(patterns) > 1:  # llguidance cannot intersect them
        raise Inexpressible
    limits += [{"patternProperties": {WITHOUT_LOOK_AHEAD.get(p, p): True}} for p in patterns]
    return not limits or {"allOf": [limit | {"additionalProperties": False} for limit in limits]}


def _key_patterns(part: _Schema) -> Iterator[str]:
    if "pattern" in part:
        yield checked(part["pattern"], str)
    elif "format" in part:
        yield checked(KEY_FORMATS.get(checked(part["format"], str)), str)
    if part.get("minLength") or "maxLength" in part:
        most = checked(part["maxLength"], int) if "maxLength" in part else ""
        yield rf"^[\s\S]{{{checked(part.get('minLength', 0), int)},{most}}}$"


def _one_of(document: Document, schema: _Schema, keyword: str) -> Any:
    branches = checked(schema[keyword], list)
    shared = {key: schema[key] for key in ("type", "required") if key in schema}
    tag: _Schema = {}
    discriminator = schema.get("discriminator")
    if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
        # A tag with a default is not listed as required, yet no reader can do without it.
        tag = {"required": [discriminator["propertyName"]]}
    options = []
    for index, branch in enumerate(branches):
        others = branches[:index] + branches[index + 1 :]
        own = {"allOf": [shared, tag, branch]}
        overlapping = [other for other in others if not exclude_each_other(document, own, other)]
        more = [negate(document, other) for other in overlapping]
        if tag and not _requires(document, branch, tag["required"][0]):
            more.append(tag)
        options.append({"allOf": [branch, *more]} if more else branch)
    return any_of(options)


def _requires(document: Document, schema: Any, name: str) -> bool:
    """Asking again would do no harm, but llguidance cannot add to a schema that holds itself."""
    return any(name in checked(p.get("required", []), list) for p in document.conjuncts(schema))


def _pattern(document: Document, schema: _Schema, keyword: str) -> Any:
    return {"pattern": checked(WITHOUT_LOOK_AHEAD.get(checked(schema[keyword], str)), str)}


def _format(document: Document, schema: _Schema, keyword: str) -> Any:
    has_pattern = any("pattern" in part for part in document.conjuncts(schema))
    return format_constraint(checked(schema[keyword], str), has_pattern)


_RULES: dict[str, Callable[[Document, _Schema, str], Any]] = {
    **dict.fromkeys(_ANNOTATIONS, lambda document, schema, keyword: True),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), _dependencies),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), unevaluated),
    "not": lambda document, schema, keyword: negate(document, schema[keyword]),
    "if": _if,
    "contains": _contains,
    "uniqueItems": _unique_items,
    "propertyNames": _property_names,
    "oneOf": _one_of,
    "pattern": _pattern,
    "format": _format,
}
