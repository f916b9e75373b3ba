"""unevaluatedProperties and unevaluatedItems, as additionalProperties and additionalItems."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, combinations, islice, product
from typing import Any, NamedTuple

from selfright.text.grammar.rewriting.document import Document, Inexpressible, any_of, checked
from selfright.text.grammar.rewriting.negation import negate

_MOST_CASES = 64


class _Case(NamedTuple):
    """A value that meets the conditions is evaluated by these schemas, and perhaps by more."""

    conditions: tuple[Any, ...] = ()
    evaluators: tuple[dict[str, Any], ...] = ()


def unevaluated(document: Document, schema: dict[str, Any], keyword: str) -> Any:
    rest = schema[keyword]
    if rest is True or rest == {}:
        return True
    cases = _cases(document, {key: value for key, value in schema.items() if key != keyword})
    if len(cases) > 1 and not document.has_one_base:  # conditions are copied from their places
        raise Inexpressible
    limit = _limit_items if keyword == "unevaluatedItems" else _limit_properties
    return any_of([{"allOf": [*case.conditions, limit(case.evaluators, rest)]} for case in cases])


def _limit_properties(evaluators: tuple[dict[str, Any], ...], rest: Any) -> Any:
    if any(each.keys() & {"additionalProperties", "unevaluatedProperties"} for each in evaluators):
        return True
    return {
        keyword: {
            name: True for each in evaluators for name in checked(each.get(keyword, {}), dict)
        }
        for keyword in ("properties", "patternProperties")
    } | {"additionalProperties": rest}


def _limit_items(evaluators: tuple[dict[str, Any], ...], rest: Any) -> Any:
    length = 0
    for each in evaluators:
        if "contains" in each:
            raise Inexpressible
        is_tuple = isinstance(each.get("items"), list)  # as before draft 2020-12
        if each.keys() & {"additionalItems" if is_tuple else "items", "unevaluatedItems"}:
            return True
        length = max(length, len(checked(each.get("items", each.get("prefixItems", [])), list)))
    return {"items": [True] * length, "additionalItems": rest}  # the form that every draft reads


def _cases(document: Document, schema: Any) -> list[_Case]:
    parts = document.conjuncts(schema)
    choices = [choice for part in parts for choice in _choices(document, part)]
    return _all_of([[_Case((), tuple(parts))], *choices])


def _choices(document: Document, part: dict[str, Any]) -> Iterator[list[_Case]]:
    def meeting(branch: Any) -> list[_Case]:
        return _all_of([[_Case((branch,))], _cases(document, branch)])

    if "$dynamicRef" in part or "$recursiveRef" in part:
        raise Inexpressible
    if "oneOf" in part:
        yield [case for branch in checked(part["oneOf"], list) for case in meeting(branch)]
    if "anyOf" in part:
        branches = [meeting(branch) for branch in checked(part["anyOf"], list)]
        sizes = range(1, len(branches) + 1)
        subsets = chain.from_iterable(combinations(branches, size) for size in sizes)
        yield [case for subset in islice(subsets, _MOST_CASES + 1) for case in _all_of(subset)]
    if "if" in part:
        yield [
            *_all_of([meeting(part["if"]), _cases(document, part.get("then", True))]),
            *(_else_cases(document, part) if "else" in part else [_Case()]),
        ]
    for name, dependent in checked(part.get("dependentSchemas", {}), dict).items():
        yield [_Case(), *_all_of([[_Case(({"required": [name]},))], _cases(document, dependent)])]


def _else_cases(document: Document, part: dict[str, Any]) -> list[_Case]:
    return _all_of([[_Case((negate(document, part["if"]),))], _cases(document, part["else"])])


def _all_of(choices: Any) -> list[_Case]:
    picks = list(islice(product(*choices), _MOST_CASES + 1))
    if len(picks) > _MOST_CASES:
        raise Inexpressible
    return [_Case(*(sum(field, ()) for field in zip(*pick, strict=True))) for pick in picks]
