from typing import Any, Literal

import pydantic
import pytest

from selfright.batch.tables.prompt import Prompt
from selfright.batch.tables.table import Int64
from selfright.batch.tables.tasks import Generate, Reply
from selfright.protocol.errors import ConfigError, RequestError


def task(schema=None, max_tokens=None):
    return Generate(Prompt("{text}"), None, None, schema, 0.0, max_tokens, {})


def test_a_cell_is_never_read_as_a_template():
    prompt = Prompt('{a} {{"key": {Unit price: $}}} {a.b}')
    cells = {"a": r"{a.b} {{ \1 {0.__class__}", "Unit price: $": "{", "a.b": "x"}
    assert prompt.fill(cells) == r'{a.b} {{ \1 {0.__class__} {"key": {} x'


@pytest.mark.parametrize(
    ("template", "words"), [('{text} as {"a": 1}', "write it twice"), ("{{text}}", "no column")]
)
def test_a_prompt_that_was_not_meant_is_refused(template, words):
    with pytest.raises(ConfigError, match=words):
        Prompt(template)


class Place(pydantic.BaseModel):
    name: str
    inside: "Place | None"


class Review(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    stars: int | None
    score: float
    tags: list[str]
    either: int | str
    place: Place


def test_a_schemas_fields_become_typed_columns():
    review = task(Review.model_json_schema())
    kinds = [str, Int64, float, list[str], Any, Any]
    assert review.columns == dict(zip(Review.model_fields, kinds, strict=True))
    assert review.values(Reply('{"mood": "bad", "score": 2}')) == ["bad", None, 2.0] + [None] * 3
    with pytest.raises(RequestError, match="does not fit its columns"):
        review.values(Reply('{"stars": 99999999999999999999}'))
    assert task({"type": "array", "items": {"enum": [1, 2]}}).columns == {"result": list[Int64]}


def test_a_cut_reply_is_a_result_only_where_that_was_asked_for():
    cut, whole = Reply("Once upon", 8, is_cut=True), Reply("Yes", 6)
    assert task(max_tokens=8).values(cut) == ["Once upon"]
    for other in (task(), task(max_tokens=100), task({"type": "string"}, 8)):
        with pytest.raises(RequestError, match="cut off after 8 tokens"):
            other.values(cut)
    holds = [[task(max_tokens=n).still_holds(each) for each in (cut, whole)] for n in (4, 8, 9)]
    assert holds == [[False, False], [True, True], [False, True]]
