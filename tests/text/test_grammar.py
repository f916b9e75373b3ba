import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfright.protocol.errors import RequestError
from selfright.sampling_params import StructuredOutputsParams
from selfright.system.bounded.processes import end_idle_children
from selfright.text.grammar import check, compile_grammar
from selfright.text.grammar.compiler import ConstraintCompiler
from selfright.text.grammar.limits import SCHEMA_LIMITS
from selfright.text.grammar.masks import new_matcher
from selfright.text.grammar.vocabulary import wrap_tokenizer


def compiled(**constraint):
    return compile_grammar(StructuredOutputsParams(**constraint))


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def tagged(type, **fields):
    return {"structural_tag": {"type": "structural_tag", "format": {"type": type, **fields}}}


NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
FREE = {"type": "any_text"}
TAGS = [tag("<f=a>", NUMBER, "</f>"), tag("<f=b>", FREE, "</f>")]
OLDER_TAGS = {
    "structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}],
    "triggers": ["<f="],
}
GBNF = r"""
root ::= word "s"  # the word may end in "s" too
       | "\u00e9" [\u0041-\u0043]
word ::= [a-z#]+
"""


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1]}', '{\n  "a":1\n}'], ["[]", "{" + " " * 9 + "}"]),
        ({"json_object": True, "disable_any_whitespace": True}, ['{"a":1}'], ['{"a": 1}']),
        ({"json_object": True, "whitespace_pattern": "\t"}, ["{\t}"], ["{ }"]),
        ({"json": '{"type": "integer", "maximum": 90000000000}'}, ["90000000000"], ["90000000001"]),
        ({"json": {"type": "array", "items": {"$ref": "#"}}}, ["[[],[[]]]"], ["[1]"]),
        ({"json": {"anyOf": [{"$ref": "#"}, {"const": {"$ref": "#"}}]}}, ['{"$ref":"#"}'], ["1"]),
        ({"json": True}, ["1", '"a"'], ["a"]),
        ({"regex": r"^\d{2}/\w+\$$"}, ["12/é$"], ["1/a$", "12/a"]),
        ({"regex": "a\nb"}, ["a\nb"], ["ab"]),
        ({"choice": ["a", "ab", "", "</s>", "<think>"]}, ["a", "ab", "", "</s>", "<think>"], ["b"]),
        ({"grammar": GBNF}, ["cats", "#s", "éB"], ["s", "éD"]),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, ["((x))"], ["(x"]),
        ({"grammar": '?start: item+\nitem: "a" | /[0-9]/'}, ["a1"], ["b"]),
        ({"grammar": 'greeting: "hi " NAME\nNAME: /[A-Z]+/'}, ["hi AL"], ["hi"]),
        (
            {"structural_tag": json.dumps(OLDER_TAGS)},
            ["", "a <f=a>1</f> b <f=a>2</f>"],
            ["a <f=a>x</f>", "<f=b>", "<f=a>1"],
        ),
        (
            tagged("triggered_tags", triggers=["<f="], tags=TAGS, at_least_one=True),
            ["<f=b>x</f> and <f=a>1</f>."],
            ["none", "<f=b>x"],
        ),
        (
            tagged("triggered_tags", triggers=["<f="], tags=TAGS, stop_after_first=True),
            ["none", "so <f=a>1</f>"],
            ["<f=a>1</f>."],
        ),
        (
            tagged("tags_with_separator", tags=TAGS, separator=","),
            ["", "<f=a>1</f>,<f=b></f>"],
            ["x"],
        ),
        (
            tagged("sequence", elements=[FREE, {"type": "const_string", "value": "=>"}, NUMBER]),
            ["so =>1"],
            ["so", "=>x=>1"],
        ),
        (tagged("or", elements=[NUMBER, {"type": "regex", "pattern": "x+"}]), ["1", "xx"], ["1x"]),
    ],
)
def test_constraints_admit_what_they_describe(admits, constraint, good, bad):
    source = compiled(**constraint)
    assert [text for text in good + bad if admits(source, text)] == good


@given(choices=st.lists(st.text(max_size=6), min_size=1, max_size=3))
def test_any_text_can_be_forced(admits, choices):
    source = compiled(choice=choices)
    assert all(admits(source, choice) for choice in choices)
    assert not admits(source, "".join(choices) + "x")


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"properties": {"a": "oops"}}}, "must be an object or boolean"),
        ({"json": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"json": {"enum": []}}, "enum"),
        ({"json": {"uniqueItems": True}}, "not supported.*uniqueItems"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"oneOf": [{}, {"type": "integer"}]}}, "oneOf"),
        ({"json": {"format": "colour"}}, "format: colour"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "is an object"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": {"const": "\ud800"}}, "surrogate"),
        ({"json": "[" * 100_000}, "--max-schema-depth"),
        ({"json": {"const": "a" * (4 << 20)}}, r"4194304 bytes \(--max-schema-bytes"),
        ({"json": {"$ref": "#"}}, "'#' leads round in a circle"),
        ({"json": {"properties": {"a b": {"$ref": "#/properties/a%20b"}}}}, "circle"),
        ({"json": {"items": {"anyOf": [{"allOf": [{"$ref": "#/items"}]}]}}}, "circle"),
        ({"json": {"$anchor": "top", "$ref": "#top"}}, "no text satisfies it"),
        ({"grammar": "start: start"}, "no text satisfies it"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": ""}, "start"),
        ({"grammar": '{"type": "object"}'}, "belongs in `json`"),
        ({"structural_tag": {}}, "structures"),
        (tagged("dispatch"), "dispatch"),
        (tagged("any_text", excludes=["a"]), "excludes"),
        (tagged("sequence", elements=[FREE, NUMBER]), "free text"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_give_the_reason(constraint, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        compiled(**constraint)
    assert refusal.value.param == f"structured_outputs.{next(iter(constraint))}"


def nested_arrays(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def test_the_depth_limit_is_exact(admits):
    source = compiled(json=nested_arrays(128))
    assert admits(source, "[" * 127 + "null" + "]" * 127)
    assert not admits(source, "[" * 126 + "null" + "]" * 126)
    with pytest.raises(RequestError, match=r"128 \(--max-schema-depth"):
        compiled(json=nested_arrays(129))


def test_a_large_schema_compiles_in_a_child_with_a_deadline(admits, monkeypatch):
    schema = {"enum": [f"value {number}" for number in range(20_000)]}
    with monkeypatch.context() as patch:
        patch.setattr(SCHEMA_LIMITS, "seconds", 0.001)
        with pytest.raises(RequestError, match="--schema-compile-timeout"):
            compiled(json=schema)
    monkeypatch.setattr(SCHEMA_LIMITS, "seconds", 100)
    assert admits(compiled(json=schema), '"value 19999"')
    with pytest.raises(RequestError, match="not valid GBNF"):
        compiled(grammar="root ::= " + '"a" ' * 10_000 + "(")


def test_that_child_runs_no_file_of_the_working_folder(admits, monkeypatch, tmp_path):
    """The folder may be a checkpoint's."""
    monkeypatch.setattr("sys.path", [os.path.abspath(entry) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    end_idle_children()
    (tmp_path / "llguidance.py").write_text("raise SystemExit('a stray file ran')")
    assert admits(compiled(choice=[f"option {number}" for number in range(5000)]), "option 4999")


def test_verdicts_are_remembered_but_not_for_ever(monkeypatch):
    tried, most = [], check._remembered_problem.cache.maxsize
    monkeypatch.setattr(check, "within_limits", lambda *job: tried.append(job) or "")
    for number in (*range(most), 0, most, 0, 1):
        check.find_problem(f"no grammar {number}")
    assert len(tried) == most + 2


def allowed(matcher):
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    return {token for token in range(mask.bit_length()) if mask >> token & 1}


def test_masks_hold_markers_but_no_other_special_or_padded_token(pieces, vocabulary):
    tokens = allowed(new_matcher(vocabulary, compiled(regex="(?s).*")))
    assert max(tokens) < len(pieces)
    names = set(pieces.convert_ids_to_tokens(tokens))
    assert {"[TOOL_CALLS]", "</s>", "▁the"} <= names
    assert not {"<s>", "<unk>", "<|end|>"} & names


@pytest.mark.parametrize(
    ("constraint", "token"),
    [
        ({"regex": "((a{1000}){1000}){1000}"}, "a"),
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: "a" start'}, "a"),
        ({"json": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}}, '"'),
        ({"grammar": 'start: <unk> "a"'}, "<unk>"),
    ],
)
def test_first_masks_of_endless_texts_and_special_tokens(pieces, vocabulary, constraint, token):
    matcher = new_matcher(vocabulary, compiled(**constraint))
    assert pieces.convert_tokens_to_ids(token) in allowed(matcher)


def test_special_tokens_are_checked_against_the_model(pieces):
    def compiled_for_model(grammar):
        return compiler.compile(StructuredOutputsParams(grammar=grammar))

    compiler = ConstraintCompiler(pieces, [], len(pieces))
    for good in ('start: "a" <|end|>', "start: <[1-5]>", 'start: "<|nothing|>"'):
        assert compiled_for_model(good) == compiled(grammar=good)
    for bad, reason in [('start: "a" <|nothing|>', "nothing"), ("start: <[99999]>", "99999")]:
        with pytest.raises(RequestError, match=reason) as refusal:
            compiled_for_model(bad)
        assert refusal.value.param == "structured_outputs.grammar"


def test_every_end_token_may_end_a_finished_text(tokenizer):
    vocabulary = wrap_tokenizer(tokenizer, [0], 49152)
    matcher = new_matcher(vocabulary, compiled(choice=["Hello there"]))
    assert not {0, 2} & allowed(matcher)
    assert matcher.consume_tokens(tokenizer.encode("Hello there"))
    assert allowed(matcher) == {0, 2}
