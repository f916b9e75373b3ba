"""The kinds of constraint that StructuredOutputsParams can hold."""

from __future__ import annotations

from typing import TYPE_CHECKING

from selfright.sampling_params import CONSTRAINTS
from selfright.text.grammar.builder import BOUNDED_WHITESPACE, CheckedGrammar, Grammar
from selfright.text.grammar.structural_tag import structural_tag

if TYPE_CHECKING:
    from selfright.sampling_params import StructuredOutputsParams


def compile_grammar(params: StructuredOutputsParams) -> str:
    """Checked llguidance source. It may block until the compile deadline, without the GIL."""
    if isinstance(params.grammar, CheckedGrammar):
        return str(params.grammar)
    grammar = Grammar(field_of(params))
    return str(grammar.compile(constraint(grammar, params)))


def field_of(params: StructuredOutputsParams) -> str:
    given = (kind for kind in CONSTRAINTS if getattr(params, kind) is not None)
    return f"structured_outputs.{next(given)}"


def constraint(grammar: Grammar, params: StructuredOutputsParams) -> str:
    return grammar.bounded(_constraint, params)


def _constraint(grammar: Grammar, params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return grammar.regex(params.regex)
    if params.choice is not None:
        return grammar.choice(params.choice)
    if params.grammar is not None:
        return grammar.nested(params.grammar)
    if params.structural_tag is not None:
        return structural_tag(grammar, params.structural_tag)
    whitespace = params.whitespace_pattern or BOUNDED_WHITESPACE
    return grammar.json(
        {"type": "object"} if params.json is None else params.json,
        None if params.disable_any_whitespace else whitespace,
    )
