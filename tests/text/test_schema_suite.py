"""The JSON Schema Test Suite, draft 2020-12, against the grammars that we compile."""

import itertools
import json
import re

import pytest
from llguidance import LLMatcher

from selfright.protocol.errors import RequestError
from selfright.sampling_params import StructuredOutputsParams
from selfright.text.grammar import compile_grammar

SCHEMAS, SUPPORTED = 383, 292  # as docs/tools-and-structured-output.md reports
WHOLE_FLOATS, FORMATS = 9, 18


@pytest.fixture(scope="module")
def suite(shared_data):
    """Each group of cases, with its grammar or its refusal."""
    outcomes = []
    for file in sorted((shared_data / "json-schema-suite").glob("*.json")):
        for group in json.loads(file.read_text()):
            try:
                outcome = compile_grammar(StructuredOutputsParams(json=group["schema"]))
            except RequestError as refusal:
                outcome = refusal
            outcomes.append((group, outcome))
    return outcomes


def test_whatever_llguidance_supports_is_accepted(suite):
    for group, outcome in suite:
        problem = LLMatcher.validate_grammar(
            json.dumps({"grammars": [{"json_schema": group["schema"]}]})
        )
        assert problem or isinstance(outcome, str), group["description"]
    assert len(suite) == SCHEMAS
    assert sum(isinstance(outcome, str) for _, outcome in suite) == SUPPORTED


def test_the_rest_are_refused_by_name(suite):
    for group, outcome in suite:
        if isinstance(outcome, RequestError):
            reason = str(outcome).partition("cannot be enforced:")[2]
            keywords = set(re.findall(r'"([$\w]{2,})":', json.dumps(group["schema"])))
            if "$dynamicAnchor" in reason:  # it may lie in the meta-schema, behind a $ref
                keywords.add("$dynamicAnchor")
            assert "Unsatisfiable" in reason or keywords & set(re.findall(r"[$\w]+", reason)), (
                reason
            )


def spellings(data):
    """A grammar fixes the order of an object's members, so any order will do."""
    if not isinstance(data, dict):
        return [json.dumps(data, ensure_ascii=False)]
    orders = itertools.islice(itertools.permutations(data.items()), 24)
    return [json.dumps(dict(members), ensure_ascii=False) for members in orders]


def test_no_invalid_instance_is_admitted_and_the_valid_ones_are(suite, admits):
    whole_floats = formats = 0
    for group, source in suite:
        for case in group["tests"] if isinstance(source, str) else ():
            admitted = any(admits(source, text) for text in spellings(case["data"]))
            if admitted == case["valid"]:
                continue
            assert case["valid"], (group["description"], case["description"])
            as_integer = re.sub(r"\.0\b", "", json.dumps(case["data"]))
            if admits(source, as_integer):  # 1.0 is spelt 1
                whole_floats += 1
            else:  # the suite takes `format` for a comment, and we enforce it
                assert "only an annotation" in case["description"]
                formats += 1
    assert (whole_floats, formats) == (WHOLE_FLOATS, FORMATS)
