"""Compiles constraints for one model, whose special tokens a Lark grammar may name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from selfright.text.grammar.builder import Grammar, plain_reason
from selfright.text.grammar.check import SpecialTokens, find_problem
from selfright.text.grammar.constraints import compile_grammar, field_of
from selfright.text.grammar.vocabulary import special_tokens

if TYPE_CHECKING:
    from selfright.sampling_params import StructuredOutputsParams
    from selfright.text.tokenization.tokenizer import Tokenizer

_TOKEN_NAME = re.compile(r"<[^<>\s]+>")


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, end_token_ids: Iterable[int], vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._end_token_ids = list(end_token_ids)
        self._vocab_size = vocab_size

    def compile(self, params: StructuredOutputsParams) -> str:
        source = compile_grammar(params)
        if _may_name_tokens(source) and (problem := find_problem(source, self._special)):
            Grammar(field_of(params)).refuse(plain_reason(problem))
        return source

    @cached_property
    def _special(self) -> SpecialTokens:
        return special_tokens(self._tokenizer, self._end_token_ids, self._vocab_size)


def _may_name_tokens(source: str) -> bool:
    """The first grammar is ours, and names only the model's own. The rest are the user's."""
    theirs = json.loads(source)["grammars"][1:] if "@grammar_" in source else []
    return any(_TOKEN_NAME.search(grammar["lark_grammar"]) for grammar in theirs)
