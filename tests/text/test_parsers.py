import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selfright.protocol.errors import ConfigError
from selfright.text.chat.prompt import render_chat
from selfright.text.chat.reply import ChatFormat
from selfright.text.markers import MARKERS
from selfright.text.parsers import registry
from selfright.text.parsers.events import Content, Reasoning, ToolCall, joined_calls
from selfright.text.parsers.hermes import Hermes
from selfright.text.parsers.json_values import closed
from selfright.text.parsers.reasoning import Thinking
from selfright.text.parsers.reply_parser import ExpectedReply, ReplyParser
from selfright.text.parsers.tool_format import Call
from tests.support.wide import fewer, wide_only

TOOLS = {
    "ping": {"type": "object", "properties": {}},
    "get-it": {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "on": {"type": "boolean"},
            "data": {"type": "array"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"$ref": "#/$defs/Code%5Bstr%5D"},
        },
        "$defs": {"Code[str]": {"type": "string"}},
    },
}
FORMATS = {kind.name: kind() for kind in registry.TOOL_FORMATS.values()}
del FORMATS["openai"]  # Harmony has a parser of its own: see test_families.py
FORMATS["hermes"], FORMATS["hermes, as a list"] = Hermes("<tool_call>"), Hermes()
FORMATS["mistral, newer"] = registry.tool_format_for("[ARGS]", "mistral")
# These differ from another only in their marks, which test_families.py tries.
LIKE_ANOTHER = ("glm45", "granite", "minimax_m2", "olmo3", "deepseek_v3", "kimi_k2", "llama4_json")
every_format = pytest.mark.parametrize(
    "name", [*(name for name in FORMATS if name not in LIKE_ANOTHER), *wide_only(*LIKE_ANOTHER)]
)
QWEN3 = registry.reasoning_format_for("", "qwen3")

AWKWARD = [*MARKERS, *"{}[](),;=\"'\\\n é🙂", "</parameter>", "42", "null", "ping", '"name"']
texts = st.lists(st.sampled_from(AWKWARD), max_size=8).map("".join)
data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(),
        "on": st.booleans(),
        "data": st.lists(data, max_size=2),
    },
)
call_lists = st.lists(
    st.just(Call("ping", {})) | st.builds(Call, st.just("get-it"), arguments),
    min_size=1,
    max_size=3,
)
cut_sizes = st.lists(st.integers(1, 12), min_size=1, max_size=6)
quick = settings(max_examples=fewer(60))


class Unfinished(Call):
    """With what its arguments say so far."""


def parse(expected, text, sizes=None, by_model=False):
    """The reply's events, with neighbouring texts joined and calls as (name, arguments)."""
    parser, events, at = ReplyParser(expected, bytes), [], 0
    for size in itertools.cycle(sizes or [len(text) + 1]):
        events += parser.feed(text[at : at + size])
        if (at := at + size) >= len(text):
            break
    events += parser.finish(by_model)
    calls = joined_calls(events)
    assert [call.index for call in calls] == list(range(parser.calls))
    assert len({call.id for call in calls}) == len(calls)
    assert sum(call.last for call in calls) == parser.whole_calls
    joined = []
    for kind, run in itertools.groupby(events, type):
        if kind is not ToolCall:
            joined.append(kind("".join(event.text for event in run)))
            continue
        for call in joined_calls(run):
            assert call.first
            if call.last:
                joined.append(Call(call.name, strict_json(call.arguments)))
            else:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(call.arguments)
                strict_json(closed(call.arguments, with_open_string=False))
                joined.append(Unfinished(call.name, strict_json(closed(call.arguments, True))))
    return joined


def strict_json(text):
    value = json.loads(text.encode(), parse_constant=pytest.fail)
    assert isinstance(value, dict)
    return value


def expecting(name, thinking=Thinking.OFF, **options):
    return ExpectedReply(QWEN3, thinking, FORMATS[name], TOOLS, **options)


@every_format
@quick
@given(calls=call_lists, sizes=cut_sizes)
def test_calls_survive_any_cuts(name, calls, sizes):
    text = "<think>\nHmm.\n</think>\n\n" + FORMATS[name].write(calls) + "\n"
    expected = expecting(name, Thinking.POSSIBLE)
    assert parse(expected, text, sizes) == parse(expected, text) == [Reasoning("Hmm."), *calls]


@every_format
@quick
@given(calls=call_lists, sizes=cut_sizes, junk=texts, where=st.floats(0, 1), lost=st.integers(0, 9))
def test_damaged_calls_stream_as_they_parse_whole(name, calls, sizes, junk, where, lost):
    text = FORMATS[name].write(calls)
    at = int(where * len(text))
    text = text[:at] + junk + text[at + lost :]
    whole = parse(expecting(name), text)
    assert parse(expecting(name), text, sizes) == parse(expecting(name), text, [1]) == whole
    says_nothing = "[]" in "".join(text.split()) or (name == "llama4_json" and "<|python_" in text)
    if not any(isinstance(event, Call) for event in whole) and not says_nothing:
        assert whole == ([Content(text)] if text else [])


@every_format
def test_a_call_that_is_cut_off_is_text_until_its_first_value_and_then_unfinished(name):
    call = Call("get-it", {"text": "Paris"})
    text = FORMATS[name].write([call])
    value = text.index("Paris")
    for end in range(1, value - 1):
        assert parse(expecting(name), text[:end], [3]) == [Content(text[:end])]
    for length in range(1, 6):
        so_far = Unfinished("get-it", {"text": "Paris"[:length]})
        assert parse(expecting(name), text[: value + length], [3]) == [so_far]
    for end in range(value + 6, len(text)):  # no part of a closing tag is taken for content
        assert [event.name for event in parse(expecting(name), text[:end], [3])] == ["get-it"]


@every_format
@pytest.mark.parametrize("arguments", [{"text": "word " * 20}, {"maybe": "word " * 20}])
def test_arguments_go_out_as_they_are_written(name, arguments):
    text = FORMATS[name].write([Call("get-it", arguments)])
    parser, sent = ReplyParser(expecting(name), bytes), ""
    for end, character in enumerate(text, 1):
        sent += "".join(event.arguments for event in parser.feed(character))
        assert sent.count("word") == text[:end].count("word")
    assert sent == json.dumps(arguments)


@every_format
def test_without_parallel_calls_only_the_first_counts(name):
    calls = [Call("ping", {}), Call("get-it", {})]
    assert parse(expecting(name, parallel=False), FORMATS[name].write(calls)) == calls[:1]


@every_format
def test_a_long_argument_is_never_read_twice(name):
    """A parser that went back over its buffer would need minutes here."""
    call = Call("get-it", {"text": "word <" * 30_000})
    assert parse(expecting(name), FORMATS[name].write([call]), [20]) == [call]


PING, IT = Call("ping", {}), lambda **arguments: Call("get-it", arguments)
XML = "<function=get-it>\n<parameter={}>\n{}\n</parameter>\n</function>".format
BARE = '{"name": "get-it", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("name", "text", "events"),
    [
        ("hermes", 'Sure.\n<tool_call>{"name": "ping"}</tool_call>', [Content("Sure."), PING]),
        (
            "hermes",
            'A <tool_call>{"name": "ping"}</tool_call> B',
            [Content("A"), PING, Content(" B")],
        ),
        ("hermes", '<tool_call>{"arguments": "{}", "name": "ping"}', [PING]),
        ("hermes", '<tool_call>{"name": "get-it", "arguments": {"a": "\n"}}', [IT(a="\n")]),
        (
            "hermes",
            '<tool_call>{"name": "get-it", "arguments": {"a": "\\ud800"}}',
            [IT(a="\ud800")],
        ),
        ("hermes", '<tool_call><tool_call>{"name": "ping"}', [Content("<tool_call>"), PING]),
        ("hermes", f"<tool_call>[{BARE}, {BARE},]</tool_call>", [IT(a=1), IT(a=1)]),
        ("hermes", f"<tool_call>{BARE}\n{BARE}</tool_call>", [IT(a=1), IT(a=1)]),
        ("hermes", f"<tool_call>{BARE}\n<tool_call>{BARE}", [IT(a=1), IT(a=1)]),
        ("hermes", f"<tool_call>\n```json\n{BARE}\n```\n</tool_call>", [IT(a=1)]),
        ("hermes", f"<tool_call>{BARE}}}</tool_call>", [IT(a=1)]),
        ("hermes", f"<tool_call>{BARE[:-1]}</tool_call>", [IT(a=1)]),
        ("hermes", f"<tool_call>{BARE[:-2]}\n</tool_call>", [IT(a=1)]),
        ("hermes", f'<tool_call>{{"type": "function", "function": {BARE}}}', [IT(a=1)]),
        ("hermes", "<tool_call>[]</tool_call>No need.", [Content("No need.")]),
        ("hermes", '<tool_call>{"name": "get-it", "count": 2}</tool_call>', [IT(count=2)]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "get-it"}', [IT(a=1)]),
        (
            "hermes",
            """<tool_call>{name: 'get-it', args: {'a': 'it\\'s "\\d"', b: [True, None,] c: 1,}}""",
            [IT(a='it\'s "\\d"', b=[True, None], c=1)],
        ),
        (
            "hermes",
            '<tool_call>{"name": "get-it", "arguments": {"a": 1, "b": ?}}',
            [Unfinished("get-it", {"a": 1}), Content(', "b": ?}}')],
        ),
        ("hermes", BARE, [IT(a=1)]),
        ("hermes", f"```json\n{BARE}\n```", [IT(a=1)]),
        ("hermes", f"One would write {BARE}", None),
        ("hermes", '{"name": "get-it", "age": 3}', None),
        ("hermes", "```python\nprint([])\n```", None),
        ("hermes", "[]", None),
        ("xlam", f"[{BARE}, {BARE}]", [IT(a=1), IT(a=1)]),
        ("xlam", f"Sure.\n```json\n[{BARE}]\n```", [Content("Sure."), IT(a=1)]),
        ("xlam", f"[TOOL_CALLS] [{BARE}]", [IT(a=1)]),
        ("xlam", f"So <tool_call>[{BARE}]</tool_call>", [Content("So"), IT(a=1)]),
        ("xlam", '[{"name": "Ada"}] and ```json\n[1]\n```', None),
        ("hermes", '<tool_call>{"name": "ping", "arguments": {"a": NaN}}', None),
        ("hermes", '<tool_call>{"name": "ping", "arguments": [1]}</tool_call>', None),
        ("hermes", '<tool_call>{"a": ' + "[" * 5000 + "]" * 5000 + "}", None),
        ("hermes", "  plain text, with blanks \n", None),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "ping"}', [PING]),
        ("llama3_json", '{"name": "Ada", "parameters": {}}', None),
        (
            "llama4_json",
            f"<|python_start|>So<|python_end|>{BARE}{BARE}",
            [Content("So"), IT(a=1), IT(a=1)],
        ),
        ("llama4_json", "<|python_start|>[get-it(a=1)]<|python_end|>", [IT(a=1)]),
        ("llama4_json", f"<|python_start|>{BARE}<|python_end|>", [IT(a=1)]),
        (
            "gemma4",
            '<|tool_call>call:get-it{a b:None,$c:{d:[<|"|>\\<|"|>]}}',
            [IT(**{"a b": None, "$c": {"d": ["\\"]}})],
        ),
        ("glm47", "Write <tool_call>name and then </tool_call>", None),
        (
            "kimi_k2",
            "<|tool_call_begin|> ping:12 <|tool_call_argument_begin|><|tool_call_end|>",
            [PING],
        ),
        ("minimax_m2", '<invoke name="ping"></invoke>', [PING]),
        ("minimax_m2", '<invoke name="other"></invoke>', None),
        ("lfm2", "<|tool_call_start|>[]<|tool_call_end|>No need.", [Content("No need.")]),
        ("mistral", '[TOOL_CALLS] [{"name": "ping", "arguments": {}, "id": "a"}]', [PING]),
        ("mistral", "[TOOL_CALLS]ping[CALL_ID]abc123def[ARGS]{}[TOOL_CALLS]ping{}", [PING, PING]),
        ("pythonic", "<|python_start|>[ping(),]<|python_end|>", [PING]),
        ("pythonic", "[get-it(a='x)', b=[True, null, (1,)])]", [IT(a="x)", b=[True, None, [1]])]),
        ("pythonic", "[get-it(a='''it's''', b='\\d')]", [IT(a="it's", b="\\d")]),
        ("pythonic", "[get-it(a=open('f'))]", None),
        ("pythonic", "[get-it(a={1})]", None),
        ("pythonic", "[1] is a footnote", None),
        ("qwen3_coder", XML("text", "42"), [IT(text="42")]),
        ("qwen3_coder", XML("code", "42"), [IT(code="42")]),
        ("qwen3_coder", XML("count", "42"), [IT(count=42)]),
        ("qwen3_coder", XML("count", "many"), [IT(count="many")]),
        ("qwen3_coder", XML("on", "True"), [IT(on=True)]),
        ("qwen3_coder", XML("maybe", "null"), [IT(maybe=None)]),
        ("qwen3_coder", XML("maybe", "7"), [IT(maybe="7")]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_models_really_write(name, text, events):
    for sizes in (None, [1]):
        assert parse(expecting(name), text, sizes) == (events or [Content(text)])


BOTH = IT(text="Oslo", count=3)


@pytest.mark.parametrize("newline", ["\n", ""])
@pytest.mark.parametrize(
    "left_out", [[2], [5], [2, 5], [6], [7], [6, 7]], ids=lambda places: str(places)
)
def test_a_closing_tag_may_be_left_out(left_out, newline):
    lines = ["<parameter=text>", "Oslo", "</parameter>", "<parameter=count>", "3", "</parameter>"]
    lines += ["</function>", "</tool_call>"]
    kept = [line for at, line in enumerate(lines) if at not in left_out]
    text = newline.join(["<tool_call>", "<function=get-it>", *kept])
    for sizes in (None, [1]):
        assert parse(expecting("qwen3_coder"), text, sizes, by_model=True) == [BOTH]


def test_a_value_may_hold_the_tags_of_its_own_format():
    call = IT(count=1, text="<parameter=other>\n<parameter=count>a</function> b</parameter>c")
    assert parse(expecting("qwen3_coder"), FORMATS["qwen3_coder"].write([call]), [1]) == [call]


def test_open_brackets_are_closed_only_if_the_model_itself_ended():
    text = "<tool_call>" + BARE[:-2]
    assert parse(expecting("hermes"), text, by_model=True) == [IT(a=1)]
    assert parse(expecting("hermes"), text) == [Unfinished("get-it", {"a": 1})]


def test_no_untagged_call_slips_past_a_grammar():
    assert parse(expecting("hermes", enforced=True), BARE) == [Content(BARE)]


STRING, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    "placed",
    [
        lambda s: {"properties": {"a": {"oneOf": [s, {"type": "null"}]}}},
        lambda s: {"properties": {"a": {"allOf": [{"description": "x"}, s]}}},
        lambda s: {"properties": {"a": {"$ref": "#/$defs/A", "x-order": 1}}, "$defs": {"A": s}},
        lambda s: {"properties": {"a": {"anyOf": [{"allOf": [s]}, {"const": None}], "x": 1}}},
        lambda s: {"properties": {"a": s | {"nullable": True, "format": "zip"}}},
        lambda s: {"properties": {"a": {"if": {}, "then": s, "else": s}}},
        lambda s: {"properties": {"a": {"enum": ["42" if s is STRING else 42, None]}}},
        lambda s: {"properties": {"a": {"type": "str" if s is STRING else "int"}}},
        lambda s: {"$ref": "#/definitions/T", "definitions": {"T": {"properties": {"a": s}}}},
        lambda s: {"allOf": [{"properties": {"b": {}}}, {"properties": {"a": s}}]},
        lambda s: {"oneOf": [{"properties": {"b": {}}}, {"properties": {"a": s}}]},
        lambda s: {"additionalProperties": s},
        lambda s: {"patternProperties": {"^a": s, "^b": {"type": "number"}}},
        lambda s: {"properties": {"a": {"allOf": [s, {"$ref": "#/properties/a"}]}}},
    ],
)
@pytest.mark.parametrize(("schema", "value"), [(STRING, "42"), (NUMBER, 42)])
def test_a_type_is_found_through_any_construct(placed, schema, value):
    expected = ExpectedReply(tool_format=FORMATS["qwen3_coder"], tools={"get-it": placed(schema)})
    assert parse(expected, XML("a", "42"), [1]) == [IT(a=value)]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("text", "events"),
    [
        ("Hm.\n{it}\n</think>\n\n", ["Hm.", BOTH]),
        ("Hm.\n{it}\n{ping}</think>Wait.", ["Hm.", BOTH, PING, Content("Wait.")]),
        ("Hm.\n{ping}\nNo:\n{it}\n</think>", ["Hm.\n{ping}\nNo:", BOTH]),
        ("Hm.\n{ping}\nNo.</think>Hello", ["Hm.\n{ping}\nNo.", Content("Hello")]),
        ("Hm.\n{it}\n</think>\n\n{it}", ["Hm.\n{it}", BOTH]),
        ("Hm.\n{it}\nor perha", ["Hm.\n{it}\nor perha"]),
    ],
)
def test_only_the_calls_that_end_a_thought_count(name, text, events):
    written = {"it": FORMATS[name].write([BOTH]), "ping": FORMATS[name].write([PING])}
    events = [Reasoning(events[0].format(**written)), *events[1:]]
    for sizes in (None, [1]):
        assert parse(expecting(name, Thinking.OPEN), text.format(**written), sizes) == events


@pytest.mark.parametrize(
    ("template", "tool_parser", "reasoning_parser"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes", "none"),
        ("Qwen-Qwen3-0.6B", "hermes", "qwen3"),
        ("Qwen3.5-4B", "qwen3_coder", "qwen3"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek_v3", "deepseek_r1"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek_v31", "deepseek_v3"),
    ],
)
def test_parsers_follow_the_template(
    templates, with_template, template, tool_parser, reasoning_parser
):
    tokenizer = with_template(templates[template])
    description = ChatFormat(tokenizer).description
    assert f"Tool-call parser: {tool_parser} (from the chat template)" in description
    assert f"Reasoning parser: {reasoning_parser} " in description

    calls = [IT(text="Zürich\n", count=3, data=[{"a": None}]), PING]
    turn = {"role": "assistant", "tool_calls": [{"function": vars(call)} for call in calls]}
    text = render_chat(tokenizer, [{"role": "user", "content": "Go"}, turn]).text
    assert FORMATS[tool_parser].write(calls) in text


@pytest.mark.parametrize(
    ("thinking", "text", "events"),
    [
        (Thinking.OPEN, "a\n\nb\n</think>\n\nc ", [Reasoning("a\n\nb"), Content("c ")]),
        (Thinking.OPEN, "<think>\na</think>b</think>", [Reasoning("a"), Content("b</think>")]),
        (Thinking.OPEN, "cut off </thi", [Reasoning("cut off </thi")]),
        (Thinking.POSSIBLE, "\n<think>\n\n</think>\n\nb", [Content("b")]),
        (Thinking.POSSIBLE, " <thin air", [Content(" <thin air")]),
        (Thinking.POSSIBLE, "say <think>", [Content("say <think>")]),
        (Thinking.OFF, "<think>a</think>b", [Content("<think>a</think>b")]),
    ],
)
def test_reasoning(thinking, text, events):
    for sizes in (None, [1], [4]):
        assert parse(ExpectedReply(QWEN3, thinking), text, sizes) == events


def test_a_call_may_end_the_thinking_unless_a_grammar_waits_for_its_end():
    text = "Try <tool_call>.\n" + FORMATS["qwen3_coder"].write([PING])
    free = expecting("qwen3_coder", Thinking.OPEN)
    assert parse(free, text, [1]) == parse(free, text) == [Reasoning("Try <tool_call>."), PING]
    assert parse(expecting("qwen3_coder", Thinking.OPEN, enforced=True), text) == [Reasoning(text)]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1", "deepseek_v3"])
@given(
    parts=st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "\n", " ", "a", "é"])),
    thinking=st.sampled_from(Thinking),
    sizes=cut_sizes,
)
def test_reasoning_survives_any_cuts(name, parts, thinking, sizes):
    expected, text = (
        ExpectedReply(registry.reasoning_format_for("", name), thinking),
        "".join(parts),
    )
    events = parse(expected, text, sizes)
    assert events == parse(expected, text)
    assert sum(event.text.count("a") for event in events) == text.count("a")


@pytest.mark.parametrize(
    ("thought", "answer"), [("<think>a b\n</think>", "\n\nc d"), ("<think>a b", ""), ("", "c d")]
)
def test_reasoning_tokens_do_not_depend_on_the_cuts(tokenizer, thought, answer):
    ids = tokenizer.encode(thought) + tokenizer.encode(answer)
    for size in (1, 3, len(ids)):
        parser = ReplyParser(ExpectedReply(QWEN3, Thinking.POSSIBLE), tokenizer.token_bytes)
        for at in range(0, len(ids), size):
            parser.feed(tokenizer.decode(ids[at : at + size]), ids[at : at + size])
        parser.finish()
        assert parser.reasoning_tokens == len(tokenizer.encode(thought))


def test_a_plugin_adds_parsers(tmp_path, tokenizer, monkeypatch, pytestconfig):
    monkeypatch.setattr(registry, "TOOL_FORMATS", dict(registry.TOOL_FORMATS))
    monkeypatch.setattr(registry, "REASONING_FORMATS", dict(registry.REASONING_FORMATS))
    manual = (pytestconfig.rootpath / "docs" / "tools-and-structured-output.md").read_text()
    plugin = tmp_path / "plugin.py"
    plugin.write_text(manual.split("## Plugins")[1].split("```python")[1].split("```")[0])
    chat = ChatFormat(tokenizer, "at_sign", "brackets", plugins=[str(plugin), None])
    turn = chat.prepare(
        [{"role": "user", "content": "Hi"}], tools=[{"name": "ping"}], tool_choice="required"
    )
    assert parse(turn.expected, "[THINK]So[/THINK]@@ping {}") == [Reasoning("So"), PING]


def test_unknown_parsers_and_broken_plugins_are_named(tokenizer):
    with pytest.raises(ConfigError, match=r"--tool-call-parser nope .* hermes"):
        ChatFormat(tokenizer, tool_parser="nope")
    with pytest.raises(ConfigError, match=r"--reasoning-parser nope .* qwen3"):
        ChatFormat(tokenizer, reasoning_parser="nope")
    with pytest.raises(ConfigError, match=r"missing\.py could not be loaded"):
        ChatFormat(tokenizer, plugins=["missing.py"])


@pytest.mark.parametrize(
    ("rest", "arguments"),
    [
        ('"input": {"text": "a"}', {"text": "a"}),
        ('"id": "1", "params": {"text": "a"}', {"text": "a"}),
        ('"words": "a"', {"words": "a"}),  # the client can then say what is wrong
        ('"arguments": []', {}),
    ],
)
def test_arguments_in_an_unusual_place_are_not_lost(rest, arguments):
    expected = ExpectedReply(tool_format=FORMATS["hermes"], tools=TOOLS)
    text = f'<tool_call>{{"name": "get-it", {rest}}}</tool_call>'
    assert parse(expected, text) == parse(expected, text, [1]) == [Call("get-it", arguments)]
