"""Schemas that llguidance cannot take as written. `jsonschema` says what is valid."""

import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from selfright.protocol.errors import RequestError
from selfright.sampling_params import StructuredOutputsParams
from selfright.text.grammar import compile_grammar
from selfright.text.grammar.rewriting.keywords import rewrite
from tests.support.wide import fewer

ID = "123e4567-e89b-42d3-a456-426614174000"


def compiled(schema):
    return compile_grammar(StructuredOutputsParams(json=schema))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Pack(pydantic.BaseModel):
    kind: Literal["pack"]
    members: "list[Pet]"


Pet = Annotated[Cat | Pack, pydantic.Field(discriminator="kind")]
Key = Annotated[str, pydantic.Field(max_length=3)]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Pet, {"kind": "pack", "members": [{"kind": "cat"}]}, {"kind": "pack", "members": [{}]}),
        (dict[Colour, int], {"red": 1}, {"green": 1}),
        (dict[Literal["a", "b"], int], {"b": 1}, {"b": "1"}),
        (dict[Key, int], {"abc": 1}, {"abcd": 1}),
        (dict[uuid.UUID, int], {ID: 1}, {"x": 1}),
        (set[Colour], ["blue", "red"], ["red", "red"]),
        (pydantic.UUID4, ID, ID.replace("-4", "-1")),
        (pydantic.IPvAnyAddress, "::1", "1.2.3"),
        (pydantic.Base64Str, "aGk=", "aGk"),
        (pydantic.SecretStr, "x", 1),
        (Path, "a/b", 1),
    ],
)
def test_what_pydantic_generates(annotation, good, bad, admits):
    adapter = pydantic.TypeAdapter(annotation)
    source = compiled(adapter.json_schema())
    adapter.validate_json(json.dumps(good))
    assert admits(source, json.dumps(good)) and not admits(source, json.dumps(bad))


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.mark.parametrize("draft", [None, "http://json-schema.org/draft-07/schema#"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"propertyNames": TEXT, "additionalProperties": TEXT}, {"a": "b"}, {"a": 1}),
        ({"propertyNames": {"type": "string", "pattern": "^x"}}, {"xy": 1}, {"yx": 1}),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        (TEXT | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", "."),
        (TEXT | {"format": "nanoid", "pattern": "^[a-z]{3}$"}, "abc", "abcd"),
        (TEXT | {"not": {"enum": ["ab", "a.c"]}}, "abc", "a.c"),
        (TEXT | {"format": "uri-reference"}, "../a?b#c", "a b"),
        ({"items": {"anyOf": [{"const": 1}, {"const": 2}]}, "uniqueItems": True}, [2, 1], [1, 1]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        (
            {
                "allOf": [closed(a=TEXT), closed(b=TEXT)],
                "unevaluatedProperties": False,
                "not": False,
            },
            {"a": "", "b": ""},
            {"a": "", "b": "", "c": ""},
        ),
    ],
)
def test_the_forms_of_zod_and_typebox(schema, good, bad, draft, admits):
    source = compiled(schema | ({"$schema": draft} if draft else {}))
    assert admits(source, json.dumps(good)) and not admits(source, json.dumps(bad))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (
            {"not": {"$ref": "#/$defs/a"}, "$defs": {"a": {"anyOf": [{"$ref": "#/not"}, TEXT]}}},
            "not",
        ),
        ({"not": {"required": 5}}, "not"),
        ({"propertyNames": {"not": {"const": "a"}}}, "propertyNames"),
        ({"dependentRequired": []}, "dependentRequired"),
        ({"propertyNames": TEXT, "items": {"items": TEXT, "uniqueItems": True}}, "uniqueItems"),
        ({"items": {"enum": list(range(30))}, "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_what_cannot_be_restated_is_refused_by_name(schema, keyword):
    with pytest.raises(RequestError, match=f'not supported: \\["{keyword}"\\]'):
        compiled(schema)


SCALARS = [None, True, 0, 1, 2.5, "", "a", "ab", "b"]
VALUES = [
    *SCALARS,
    *([], [1], ["a"], [1, 1], [1, "a"], ["a", "a", 0], {}),
    *({name: value} for name in ("a", "b", "ab") for value in (1, "a", {"a": 1})),
    *({"a": one, "b": other} for one in (1, "a") for other in (0, "b")),
]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def name():
        return rng.choice("ab")

    plain = [
        lambda: {"type": rng.choice(["string", "number", "integer", "object", "array"])},
        lambda: {"enum": rng.sample(SCALARS, 3)},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {"required": [name()]},
        lambda: {rng.choice(["minimum", "exclusiveMaximum", "maxLength", "minItems"]): 1},
    ]
    nested = [
        lambda: {"properties": {name(): inner()}},
        lambda: {
            rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): [inner(), inner()]
        },
        lambda: {rng.choice(["not", "propertyNames", "additionalProperties"]): inner()},
        lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties"]): inner()},
        lambda: {key: inner() for key in ("if", *rng.sample(["then", "else"], rng.randint(0, 2)))},
        lambda: {"dependentSchemas": {name(): inner()}},
        lambda: {"items": inner(), "uniqueItems": True},
    ]
    if rng.random() < 0.1:
        return rng.random() < 0.5
    makers = rng.sample(plain + (2 * nested if depth else []), rng.randint(1, 1 + depth))
    return {key: value for make in makers for key, value in make().items()}


def test_random_schemas_keep_their_meaning_and_admit_nothing_invalid():
    rng, served, tokenizer = random.Random(0), 0, LLTokenizer("byte")
    for _ in range(rounds := fewer(300)):
        schema = {"allOf": [random_schema(rng, 2)]}
        rewritten = rewrite(schema)
        before, after = map(jsonschema.Draft202012Validator, (schema, rewritten))
        source = json.dumps({"grammars": [{"json_schema": rewritten}]})
        matcher = LLMatcher(tokenizer, source, log_level=0)
        served += rewritten != schema and not matcher.is_error()
        for value in VALUES:
            is_valid = before.is_valid(value)
            # The older form of a tuple means nothing to this validator.
            if "additionalItems" not in source:
                assert after.is_valid(value) == is_valid, (schema, value)
            if not is_valid and not matcher.is_error():
                trial = matcher.deep_copy()
                is_admitted = trial.consume_tokens(list(json.dumps(value).encode()))
                assert not (is_admitted and trial.is_accepting()), (schema, value)
    assert served > rounds / 4
