"""Structured output: from a request's constraint to llguidance source that is known to compile."""

from selfright.text.grammar.constraints import compile_grammar
from selfright.text.grammar.limits import set_limits

__all__ = ["compile_grammar", "set_limits"]
