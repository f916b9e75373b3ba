"""A Lark grammar and its pattern admit the same texts, as llguidance reads each."""

import json

import pytest

from selfright.sampling_params import StructuredOutputsParams
from selfright.text.grammar import compile_grammar
from selfright.text.grammar.lark_regex import NotRegularError, lark_to_regex

PATCH = r"""
start: "Begin" LF change+ "End" LF?  // a patch
?change: "Add: " file LF ("+" /(.*)/ LF)+ -> add
    | "Delete: " file LF
file: /[^\n]+/
%import common.LF
"""
SUM = """
start: term (("+" | "-") term)~1..2 ["!"i]
term.2: NUMBER | LOW{2} | "(x\\x29"
LOW: "a".."c"
%import common (NUMBER, WS)
%ignore WS
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            PATCH,
            ['Begin\nAdd: a\n+say "\\n"\t\n+\nDelete: b\nEnd', "Begin\nDelete: b\nEnd\n"],
            ["Begin\nEnd", "Begin\nAdd: a\nsay\nEnd", "Begin\nDelete: b\nEnd\n\n"],
        ),
        (SUM, ["1.5 + ab -\n(x)", "1+2!"], ["1", "1+2+3+4", "1 + a", "1 + ad", "1.5 + x"]),
    ],
    ids=["patch", "sum"],
)
def test_its_sentences_are_those_of_the_pattern(admits, grammar, good, bad):
    schema = {"type": "string", "pattern": f"^(?:{lark_to_regex(grammar)})$"}
    in_json = compile_grammar(StructuredOutputsParams(json=schema))
    assert [text for text in good + bad if admits(in_json, json.dumps(text))] == good
    plain = compile_grammar(StructuredOutputsParams(grammar=grammar.replace("term.2", "term")))
    assert [text for text in good + bad if admits(plain, text)] == good


@pytest.mark.parametrize(
    ("grammar", "error", "reason"),
    [
        ('start: "(" start? ")"', NotRegularError, "start refers to itself"),
        ("start: %json {}", NotRegularError, "uses %json"),
        ("start: " + "(" * 5000, NotRegularError, "nested too deeply"),
        (
            "start: a0\na40: /a/" + "".join(f"\na{n}: a{n + 1} a{n + 1}" for n in range(40)),
            *(NotRegularError, "over 8192 characters"),
        ),
        ("start: other", ValueError, "'other' is not defined"),
        ('start: ("a"', ValueError, "never closed"),
        ("hello", ValueError, "defines nothing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_has_no_pattern_is_named(grammar, error, reason):
    with pytest.raises(error, match=reason):
        lark_to_regex(grammar)
