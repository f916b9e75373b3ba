"""A request's grammar and its parser must agree: whatever the one admits, the other reads."""

import json
import random

import jsonschema
import pytest

from selfright.protocol.errors import RequestError
from selfright.sampling_params import SamplingParams, StructuredOutputsParams
from selfright.text.chat.reply import ChatFormat
from selfright.text.detokenizer import Detokenizer
from selfright.text.grammar import compile_grammar
from selfright.text.grammar.masks import new_matcher
from selfright.text.parsers.events import ToolCall, joined_calls
from selfright.text.parsers.reasoning import Thinking
from selfright.text.parsers.registry import TOOL_FORMATS
from selfright.text.parsers.tool_format import Call
from tests.support.wide import fewer, wide_only
from tests.text.test_parsers import LIKE_ANOTHER

ASK = [{"role": "user", "content": "Go"}]
BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"
BOOKING = {
    "type": "object",
    "$defs": {
        "Seat": {"enum": ["aisle", "1"]},
        "Row": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "seat": {"$ref": "#/$defs/Seat"},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}, "maxItems": 2},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "boolean"}]},
    },
    "required": ["seat", "code"],
}
GOOD = Call("book", {"seat": "aisle", "rows": [3], "code": '"12"'})


def tools(strict=False):
    return [
        {"type": "function", "function": {"name": "book", "parameters": BOOKING, "strict": strict}},
        {"type": "function", "function": {"name": "ping"}},
    ]


# Harmony and Muse put a header before an answer, and test_families.py has them with it.
ALL = sorted({kind.name for kind in TOOL_FORMATS.values()} - {"openai", "muse"})
FORMATS = [
    *(name for name in ALL if name not in LIKE_ANOTHER),
    *wide_only(*LIKE_ANOTHER),
    "mistral [ARGS]",
    "hermes <tool_call>",
]
# Without its headers, Muse is refused wherever a plain answer has to be told from a call.
without_muse = pytest.mark.parametrize("chat", FORMATS, indirect=True)


@pytest.fixture(params=[*FORMATS, "muse"])
def chat(request, with_template):
    name, _, hint = request.param.partition(" ")
    return ChatFormat(
        with_template(f"{{# {hint} #}}{{{{ tools | tojson }}}}{BARE}"), tool_parser=name
    )


def bare_string(turn, field="string_parameter"):
    """What stands before and after the value of `code`, where a format writes strings bare."""
    spelling = getattr(turn.expected.tool_format, "spelling", None)
    form = getattr(spelling, field) if spelling and spelling.string_parameter else "{value}"
    return form.replace("{key}", "code").split("{value}")


def random_reply(turn, vocabulary, seed):
    """The events of a model that draws any token that the grammar allows."""
    tokenizer, draw = turn.tokenizer, random.Random(seed)
    matcher = new_matcher(vocabulary, compile_grammar(turn.structured_outputs))
    params = SamplingParams(keep_special_tokens=turn.keep_special_tokens)
    detokenizer, parser, events = Detokenizer(tokenizer, params), turn.parser(), []
    way_out = vocabulary.tokenize_str(bare_string(turn)[1].rstrip())
    for step in range(1, 5000):
        if step % 20 == 0 and matcher.validate_tokens(way_out) == len(way_out) > 0:
            tokens = way_out
        else:
            mask = matcher.compute_logit_bias()
            tokens = [draw.choice([token for token, allowed in enumerate(mask) if allowed])]
        if tokens == [tokenizer.eos_token_id]:
            return events + parser.feed(detokenizer.finish()) + parser.finish()
        assert matcher.consume_tokens(tokens)
        events += parser.feed("".join(map(detokenizer.add, tokens)), tokens)
    pytest.fail("the reply never ended")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "book"}}])
def test_a_random_model_makes_only_valid_calls(chat, vocabulary, choice):
    turn = chat.prepare(ASK, tools=tools(), tool_choice=choice)
    assert '"book"' in turn.prompt.text
    for seed in range(fewer(5)):
        calls = random_reply(turn, vocabulary, seed)
        assert calls
        assert all(isinstance(call, ToolCall) for call in calls), calls
        calls = joined_calls(calls)
        assert choice == "required" or [call.name for call in calls] == ["book"]
        for call in calls:
            schema = BOOKING if call.name == "book" else {"const": {}}
            jsonschema.validate(json.loads(call.arguments), schema)


def written(turn, *calls):
    """A string that a pattern holds is written as JSON in every format."""
    text = turn.expected.tool_format.write(calls).replace('"\\"12\\""', '"12"')
    return text.replace('"12"'.join(bare_string(turn)), '"12"'.join(bare_string(turn, "parameter")))


@without_muse
def test_strict_tools_leave_the_model_its_choice(chat, admits):
    assert chat.prepare(ASK, tools=tools()).structured_outputs is None
    turn = chat.prepare(ASK, tools=tools(strict=True))
    source = compile_grammar(turn.structured_outputs)
    assert admits(source, "No tool is needed.")
    assert admits(source, written(turn, GOOD, Call("ping", {})))
    assert not admits(source, written(turn, Call("book", GOOD.arguments | {"rows": [10]})))
    assert not admits(source, written(turn, Call("unknown", {})))


@pytest.mark.parametrize("chat", ["muse"], indirect=True)
def test_muse_without_its_headers_is_refused_and_not_forced_to_call(chat):
    with pytest.raises(RequestError, match="need --reasoning-parser muse"):
        chat.prepare(ASK, tools=tools(strict=True))


@without_muse
def test_a_loose_tool_beside_a_strict_one_is_held_only_to_names_and_types(chat, admits):
    properties = {
        "note": {"type": ["string", "null"]},
        "ids": {"type": "array", "uniqueItems": True},
    }
    loose = {"name": "loose", "parameters": {"properties": properties}}
    turn = chat.prepare(ASK, tools=[*tools(strict=True), loose])
    source = compile_grammar(turn.structured_outputs)
    assert admits(source, written(turn, Call("loose", {"note": "a b", "ids": [1, 1]})))
    assert not admits(source, written(turn, Call("loose", {"ids": 1})))


def test_a_named_tool_may_take_a_map_with_property_names(chat, admits):
    counts = {"type": "object", "propertyNames": {"type": "string"}}
    counts["additionalProperties"] = {"type": "integer"}
    tool = {"name": "tally", "parameters": {"type": "object", "properties": {"counts": counts}}}
    turn = chat.prepare(ASK, tools=[tool], tool_choice={"function": {"name": "tally"}})
    source = compile_grammar(turn.structured_outputs)
    text = written(turn, Call("tally", {"counts": {"a": 1}})).replace("{a:", '{"a":')  # Gemma's
    assert admits(source, text)
    assert not admits(source, text.replace("1}", '"one"}'))


def test_parallel_calls_can_be_switched_off(chat, admits):
    turn = chat.prepare(ASK, tools=tools(), tool_choice="required", parallel_tool_calls=False)
    assert admits(compile_grammar(turn.structured_outputs), written(turn, GOOD))
    assert not admits(compile_grammar(turn.structured_outputs), written(turn, GOOD, GOOD))


def test_a_model_that_knows_no_tools_is_held_to_one_call(with_template, admits):
    turn = ChatFormat(with_template(BARE)).prepare(ASK, tools=tools(), tool_choice="required")
    assert '"book"' in turn.prompt.text
    assert admits(compile_grammar(turn.structured_outputs), written(turn, GOOD))
    assert not admits(compile_grammar(turn.structured_outputs), written(turn, GOOD, GOOD))


def test_with_a_schema_for_the_answer_tools_can_still_be_called(chat, admits):
    answer = StructuredOutputsParams(json={"type": "object", "required": ["total"]})
    turn = chat.prepare(ASK, tools=tools(strict=True), structured_outputs=answer)
    replies = [written(turn, GOOD), '{"total": 1}', "{}", "Hello"]
    assert [admits(compile_grammar(turn.structured_outputs), r) for r in replies] == [
        True,
        True,
        False,
        False,
    ]


def test_the_most_tools_that_a_request_may_bring(with_template, admits):
    many = [{"name": f"f{n}", "parameters": {"properties": {f"p{n}": {}}}} for n in range(2048)]
    turn = ChatFormat(with_template(BARE)).prepare(ASK, tools=many, tool_choice="required")
    assert admits(
        compile_grammar(turn.structured_outputs), written(turn, Call("f2047", {"p2047": 1}))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": tools(), "tool_choice": "always"}, "tool_choice is invalid"),
        ({"tools": tools(), "tool_choice": {"function": {"name": "fly"}}}, "'fly'"),
        (
            {
                "tools": [
                    {
                        "name": "f",
                        "strict": True,
                        "parameters": {"properties": {"a": {"not": {"pattern": "a"}}}},
                    }
                ]
            },
            'tools cannot be enforced.*"not"',
        ),
        (
            {
                "tools": tools(),
                "tool_choice": "required",
                "structured_outputs": StructuredOutputsParams(regex="a"),
            },
            "cannot be combined",
        ),
    ],
)
@without_muse
def test_refusals(chat, options, message):
    with pytest.raises(RequestError, match=message):
        chat.prepare(ASK, **options)


@without_muse
def test_tool_choice_narrows_what_is_parsed(chat):
    assert chat.prepare(ASK, tools=tools(), tool_choice="none").expected.tool_format is None
    only_ping = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools()[1:]}}
    assert list(chat.prepare(ASK, tools=tools(), tool_choice=only_ping).expected.tools) == ["ping"]


@pytest.mark.parametrize(
    ("template", "switch", "state", "replies"),
    [
        ("Qwen-Qwen3-0.6B", None, Thinking.POSSIBLE, ["<think>a</think>\n\n1", "1"]),
        ("Qwen-Qwen3-0.6B", False, Thinking.OFF, ["1"]),
        ("Qwen3.5-4B", None, Thinking.OPEN, ["<think>a</think>\n\n1", "a</think>1"]),
        ("Qwen3.5-4B", False, Thinking.OFF, ["1"]),
        ("deepseek-ai-DeepSeek-V3.1", None, Thinking.OFF, ["1"]),
        ("deepseek-ai-DeepSeek-V3.1", True, Thinking.OPEN, ["<think>a</think>\n\n1", "a</think>1"]),
    ],
)
def test_a_constraint_starts_after_thinking(
    templates, with_template, admits, template, switch, state, replies
):
    turn = ChatFormat(with_template(templates[template])).prepare(
        [{"role": "user", "content": "Is this a <think>"}],
        structured_outputs=StructuredOutputsParams(json={"type": "integer"}),
        chat_template_kwargs={"enable_thinking": switch},
    )
    assert turn.expected.thinking is state
    tried = ["<think>a</think>\n\n1", "a</think>1", "1", "a", "<think>a</think>b"]
    assert [r for r in tried if admits(compile_grammar(turn.structured_outputs), r)] == replies


def test_a_rendered_grammar_can_be_sent_back(templates, with_template, admits):
    wanted = StructuredOutputsParams(grammar='root ::= "yes"')
    turn = ChatFormat(with_template(templates["Qwen3.5-4B"])).prepare(
        ASK, structured_outputs=wanted
    )
    source = compile_grammar(StructuredOutputsParams(grammar=str(turn.structured_outputs.grammar)))
    assert admits(source, "a</think>yes")
    assert not admits(source, "a</think>no")


def test_a_constraint_that_spells_the_thinking_covers_it(templates, with_template, admits):
    forced = StructuredOutputsParams(choice=["a</think>b"])
    turn = ChatFormat(with_template(templates["Qwen3.5-4B"])).prepare(
        ASK, structured_outputs=forced
    )
    assert admits(compile_grammar(turn.structured_outputs), "a</think>b")
    assert not admits(compile_grammar(turn.structured_outputs), "x</think>a</think>b")


@pytest.mark.parametrize(
    ("parser", "switch", "state"),
    [
        ("qwen3", None, Thinking.POSSIBLE),
        ("deepseek_r1", None, Thinking.OPEN),
        ("deepseek_r1", False, Thinking.POSSIBLE),
        ("deepseek_v3", None, Thinking.POSSIBLE),
        ("deepseek_v3", True, Thinking.OPEN),
    ],
)
def test_a_named_parser_on_a_template_without_markers(with_template, parser, switch, state):
    chat = ChatFormat(with_template(BARE), reasoning_parser=parser)
    assert chat.prepare(ASK, chat_template_kwargs={"thinking": switch}).expected.thinking is state


@pytest.mark.parametrize(
    ("prefill", "state"), [("<think>So far", Thinking.OPEN), ("<think>a</think>b", Thinking.OFF)]
)
def test_a_continued_message_carries_on_where_it_was(with_template, prefill, state):
    turn = ChatFormat(with_template(BARE), reasoning_parser="qwen3").prepare(
        [*ASK, {"role": "assistant", "content": prefill}],
        add_generation_prompt=False,
        continue_final_message=True,
    )
    assert turn.expected.thinking is state


@without_muse
def test_a_tool_that_is_not_allowed_cannot_be_called(chat, admits):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": tools()[1:]}
    turn = chat.prepare(ASK, tools=tools(), tool_choice=allowed)
    source, write = compile_grammar(turn.structured_outputs), turn.expected.tool_format.write
    assert admits(source, "Hello") and admits(source, write([Call("ping", {})]))
    assert not admits(source, write([GOOD]))


@without_muse
def test_a_loose_tool_beside_a_strict_one_keeps_its_arguments(chat, admits):
    pair = {"properties": {"to": {"enum": ["a"]}, "at": {"type": "integer"}}, "required": ["to"]}
    referred = {"$ref": "#/$defs/Pair", "$defs": {"Pair": pair}}
    offered = [{"name": "f", "parameters": pair}, {"name": "g", "parameters": referred}]
    turn = chat.prepare(ASK, tools=[*offered, {"name": "ping", "strict": True}])
    source, write = compile_grammar(turn.structured_outputs), turn.expected.tool_format.write
    for name in "fg":
        assert admits(source, write([Call(name, {"to": "a", "at": 1})]))
    assert not admits(source, write([Call("f", {"at": 1})]))


def test_a_loose_tool_that_takes_any_arguments_still_does(with_template, admits):
    anything = {"name": "f", "parameters": {"properties": {}, "additionalProperties": True}}
    turn = ChatFormat(with_template(BARE)).prepare(ASK, tools=[anything, *tools(strict=True)])
    text = turn.expected.tool_format.write([Call("f", {"a": 1})])
    assert admits(compile_grammar(turn.structured_outputs), text)


@pytest.mark.parametrize(("template", "calls"), [(BARE, 0), ("{{ tools | tojson }}" + BARE, 1)])
def test_a_model_that_never_learnt_calls_has_only_the_offered_tools(with_template, template, calls):
    turn = ChatFormat(with_template(template)).prepare(ASK, tools=tools())
    text = turn.expected.tool_format.write([Call("tool_name", {"parameter": "value"})])
    for pieces in ([text], text):
        parser = turn.parser()
        events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(True)
        assert parser.calls == calls
        assert "".join(getattr(event, "text", "") for event in events) == ("" if calls else text)
