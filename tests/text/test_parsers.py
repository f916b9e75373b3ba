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
from selfright.text.parsers.events import Content, Reasoning, ToolCall
from selfright.text.parsers.reasoning import Thinking
from selfright.text.parsers.reply_parser import ExpectedReply, ReplyParser
from selfright.text.parsers.tool_format import Call
from tests.support.wide import fewer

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
FORMATS = {name: registry.tool_format_for("", name) for name in registry.TOOL_FORMATS}
FORMATS["mistral, newer"] = registry.tool_format_for("[ARGS]", "mistral")
every_format = pytest.mark.parametrize("name", FORMATS)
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


def parse(expected, text, sizes=None):
    """The reply's events, with neighbouring texts joined and calls as (name, arguments)."""
    parser, events, at = ReplyParser(expected, bytes), [], 0
    for size in itertools.cycle(sizes or [len(text) + 1]):
        events += parser.feed(text[at : at + size])
        if (at := at + size) >= len(text):
            break
    events += parser.finish()
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [call.index for call in calls] == list(range(parser.calls))
    assert len({call.id for call in calls}) == len(calls)
    joined = []
    for kind, run in itertools.groupby(events, type):
        if kind is ToolCall:
            joined += [Call(c.name, strict_json(c.arguments)) for c in run]
        else:
            joined.append(kind("".join(event.text for event in run)))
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
    if not any(isinstance(event, Call) for event in whole):
        assert whole == ([Content(text)] if text else [])


@every_format
def test_a_call_that_is_cut_off_comes_back_as_text(name):
    text = FORMATS[name].write([Call("get-it", {"text": "Paris"})])
    for end in range(1, text.index("Paris") + 7):
        assert parse(expecting(name), text[:end], [3]) == [Content(text[:end])]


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
        ("hermes", '<tool_call>{"name": "ping", "arguments": {"a": NaN}}', None),
        ("hermes", '<tool_call>{"name": "ping", "arguments": [1]}</tool_call>', None),
        ("hermes", '<tool_call>{"a": ' + "[" * 5000 + "]" * 5000 + "}", None),
        ("hermes", "  plain text, with blanks \n", None),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "ping"}', [PING]),
        ("llama3_json", '{"name": "Ada", "parameters": {}}', None),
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


@pytest.mark.parametrize("name", registry.REASONING_FORMATS)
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
