"""A checkpoint's response_template reads as transformers reads it."""

import copy
import json

import pytest
from transformers.utils.chat_parsing import parse_response

from selfright.protocol.errors import ConfigError, RequestError
from selfright.text.chat.reply import ChatFormat
from selfright.text.grammar import compile_grammar
from selfright.text.parsers.events import ToolCall
from selfright.text.tokenization.tokenizer import Tokenizer
from tests.text.real_templates import chat_template, response_template
from tests.text.test_families import (
    ASK,
    CALLS,
    THINKING,
    TOOLS,
    assistants_part,
    at_every_split,
    message,
)

BARE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}<ai>"
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@pytest.fixture
def declaring(with_template):
    def make(declared, template=BARE):
        tokenizer = with_template(template)
        tokenizer.response_template = declared
        return tokenizer

    return make


def theirs(declared, prompt, text):
    parsed = parse_response(text, copy.deepcopy(declared), prefix=prompt, tools=TOOLS)
    calls = [call["function"] for call in parsed.get("tool_calls", ())]
    thought = parsed.get("thinking", parsed.get("reasoning_content", "")).strip()
    return thought, parsed.get("content", "").strip(), [(c["name"], c["arguments"]) for c in calls]


@pytest.mark.parametrize(
    ("template", "declared", "end", "built_in"),
    [
        ("qwen3", "qwen3", "", "hermes"),
        ("qwen3_5_think", "qwen3_5", "", "qwen3_coder"),
        ("glm4moe", "glm4moe", "", "glm45"),
        ("glm5", "glm4moe", "", "glm47"),
        ("laguna", "laguna", "", "glm45"),
        ("llama3_1", "llama3", "<|eot_id|>", "llama3_json"),
        ("gptoss", "gptoss", "<|call|>", "openai"),
        ("lfm2_2_5_v3", "lfm2_2_5_v3", "", "lfm2"),
        ("nemotron_3_nano", "nemotron_3", "", "qwen3_coder"),
        ("olmo3_instruct", "olmo3", "", "olmo3"),
        ("minicpm5", "minicpm5", "", "hf"),
        ("gemma4_v10", "gemma4", "", "gemma4"),
        ("deepseekv3_v5", "deepseekv3_v5", "", "deepseek_v31"),
    ],
)
def test_trls_templates(declaring, template, declared, end, built_in):
    declared = response_template(declared)
    tokenizer = declaring(declared, chat_template(f"trl/{template}"))
    assert f"Tool-call parser: {built_in} " in ChatFormat(tokenizer).description
    assert "no effect" not in ChatFormat(tokenizer).description
    turn = ChatFormat(tokenizer, "hf", "hf").prepare(
        ASK, tools=TOOLS, chat_template_kwargs=THINKING
    )
    calls = [("get_weather", {"city": "Oslo, Norway", "days": 3, "tags": ["a"]}), CALLS[1]]
    calls = calls[: 1 if end else 2]
    text = assistants_part(tokenizer, turn, calls)
    ours = at_every_split(turn, text)
    assert ours[2] == calls
    assert ours == theirs(declared, turn.prompt.text, text + end)


def with_calls(**field):
    calls = {"open_pattern": r"<call (?P<name>\w+)>", "close": "</call>", "transform": NAMED}
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {k: v for k, v in (calls | {"repeats": True} | field).items() if v},
        "content": {},
    }
    return {"start_anchor": "<ai>", "fields": fields}


def tagged(pattern, **options):
    return with_calls(content="xml-inline", content_args={"tag_pattern": pattern, **options})


def unnamed(content, transform, **field):
    opening = {"open": "<call>", "open_pattern": None}
    return with_calls(content=content, transform=transform, **opening, **field)


TAG = r"<(?P<key>\w+)>(?P<value>.*?)</>"
CALL = "<call get_weather>{}</call>".format
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
BY_KIND = {"group": "kind", "parsers": {"s": {"name": "text"}, "j": {"name": "json"}}}
CHANNELS = {
    "start_anchor_pattern": r"<ai>",
    "fields": {
        "thinking": {"open": "<notes>", "close": "<stop><ai>", "repeats": True, "join": " / "},
        "content": {"open_pattern": r"(?:<ai>)?<say>", "close": ["<stop>", "<done>"]},
        "tool_calls": tagged(TAG)["fields"]["tool_calls"],
    },
}


@pytest.mark.parametrize(
    ("declared", "text", "streams"),
    [
        (tagged(TAG), "<hm> So </hm>Hi" + CALL("[[ <city> a </><days>3</><x>4</> ]]"), True),
        (tagged(TAG, value_parser={"name": "text"}), CALL("<city> a </><metric>true</>"), True),
        (
            tagged(r"<(?P<key>\w+) (?P<kind>.)>(?P<value>.*?)</>", value_parser_by=BY_KIND),
            CALL('<days s>3</><city j>4</><tags j>["a"]</>'),
            True,
        ),
        (tagged(TAG, merge_duplicates=True), CALL("<tags>a</><tags>b</><days>2</>"), False),
        (tagged(r"<(?P<key>\w+)>(?P<value>.*?)</\1>"), CALL("<city>a</b></city>"), False),
        (tagged(TAG, value_parser={"name": "float"}), CALL("<x> 1.5 </>"), False),
        (with_calls(content="kv-lines"), CALL("city: a: b\nnoise\n days : 3"), False),
        (
            with_calls(
                content="json", content_args={"string_delims": [["«", "»"]], "unquoted_keys": True}
            ),
            CALL('{city: «a "b"», tags: [«c»]}') + CALL("{}"),
            True,
        ),
        (
            unnamed("python-call-list", EACH, transform_each=True, repeats=False),
            "<call>[get_time(city='a'), get_weather(tags=['b'], metric=False)]</call>",
            True,
        ),
        (
            unnamed(
                "json", {"function": {"name": "{content.tool}", "arguments": "{content.in.all}"}}
            ),
            '<call>{"tool": "get_time", "in": {"all": {"city": "a"}}}</call>',
            False,
        ),
        (
            unnamed(
                "json",
                {"function": {"name": "{t}", "arguments": "{p}"}},
                transform_each=True,
                repeats=False,
            ),
            '<call>[{"t": "get_time", "p": {}}, {"t": "get_weather", "p": {"days": "3"}}]</call>',
            False,
        ),
        (
            unnamed("json", NAMED, close=None, close_pattern=r"</call (?P<name>\w+)>"),
            '<call>{"city": "a"}</call get_time>',
            False,
        ),
        (
            CHANNELS,
            "<notes>a<stop><ai>junk<notes>b<stop><ai><say>Hi<stop><ai>" + CALL("<city>a</>"),
            True,
        ),
    ],
)
def test_every_kind_of_field(declaring, declared, text, streams):
    chat = ChatFormat(declaring(declared))
    assert chat.description.count("hf (from the response template)") == 2
    turn = chat.prepare(ASK, tools=TOOLS)
    ours = at_every_split(turn, text)
    assert ours[2]
    assert ours == theirs(declared, turn.prompt.text, text)
    early = turn.parser().feed(text[: text.index("</call")])
    assert any(isinstance(event, ToolCall) for event in early) == streams


@pytest.mark.parametrize(
    "text", [CALL("{"), "<call get_time", "<call>[1]</call>", "<call>{}</call>"]
)
def test_what_is_no_call_stays_content(declaring, text):
    for declared in (with_calls(content="json"), unnamed("json", {"name": "{content.tool}"})):
        turn = ChatFormat(declaring(declared)).prepare(ASK, tools=TOOLS)
        assert at_every_split(turn, text) == ("", text, [])


def test_it_is_read_from_the_tokenizers_settings(pieces_folder, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((pieces_folder / "tokenizer.json").read_bytes())
    declared = with_calls(content="json", close="<|end|>")
    settings = {"chat_template": BARE, "response_template": declared}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    chat = ChatFormat(Tokenizer.load(tmp_path))
    turn = chat.prepare(ASK, tools=TOOLS)
    assert turn.keep_special_tokens == ("<|end|>",)
    assert message(turn, "<call get_time>{}<|end|>") == ("", "", [("get_time", {})])
    with pytest.raises(RequestError, match=r"tools cannot be enforced.* not show how to write"):
        chat.prepare(ASK, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("declared", "problem"),
    [
        (with_calls() | {"version": 2}, "version"),
        (with_calls() | {"start_anchor": None}, "needs a start_anchor"),
        (with_calls(content="yaml"), "yaml"),
        (with_calls(content_args={"eval": True}), "eval"),
        (with_calls(open="<call>"), "both open and open_pattern"),
        (with_calls(open_pattern="("), "is invalid"),
        (with_calls(open_pattern="(a{999}){999}"), "repeats over"),
        (tagged("(?P<key>.)"), "groups key and value"),
        ({"start_anchor": "<ai>", "fields": {"score": {"open": "<n>"}}}, "no place .* 'score'"),
        ("text", "Expected `object`"),
    ],
)
def test_one_that_cannot_be_used_is_named(declaring, declared, problem):
    description = ChatFormat(declaring(declared)).description
    assert "Tool-call parser: hermes" in description
    assert "response_template has no effect" in description
    with pytest.raises(ConfigError, match=problem):
        ChatFormat(declaring(declared), "hf")


def test_hf_needs_one(declaring):
    with pytest.raises(ConfigError, match=r"tokenizer_config\.json has none"):
        ChatFormat(declaring(None), reasoning_parser="hf")


def test_a_pattern_that_runs_away_fails_its_own_request(declaring, monkeypatch):
    monkeypatch.setattr("selfright.text.parsers.delimiter._SECONDS", 0.01)
    declared = with_calls(content="json", open_pattern=r"(?P<name>(a|aa|aaa)+)+\d\1")
    turn = ChatFormat(declaring(declared)).prepare(ASK, tools=TOOLS)
    with pytest.raises(RequestError, match="response template took over"):
        message(turn, "a" * 200 + "!")


def showing(call):
    calls = f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
    turns = f"{{% for m in messages %}}{{{{ m.content }}}}{calls};{{% endfor %}}"
    return "{{ tools | tojson }}" + turns + "{{ '<ai>' if add_generation_prompt }}"


@pytest.mark.parametrize("form", ["minicpm5", "json"])
def test_an_unfamiliar_format_is_enforced_as_the_chat_template_writes_it(declaring, admits, form):
    if form == "json":
        template = showing("<call {{ c.function.name }}>{{ c.function.arguments | tojson }}</call>")
        tokenizer = declaring(with_calls(content="json"), template)
        text = CALL('{"city": "Oslo", "days": 3, "zip": "12"}') + "<call get_time>{}</call>"
    else:
        tokenizer = declaring(response_template(form), chat_template(f"trl/{form}"))
        values = {"city": "Oslo", "days": 3, "zip": 12}
        text = "".join(f'<param name="{key}">{value}</param>' for key, value in values.items())
        text = (
            f'<function name="get_weather">{text}</function>\n<function name="get_time"></function>'
        )
    calls = [("get_weather", {"city": "Oslo", "days": 3, "zip": "12"}), ("get_time", {})]
    strict = [tool["function"] | {"strict": True} for tool in TOOLS]
    for options in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        turn = ChatFormat(tokenizer).prepare(ASK, **options)
        source = compile_grammar(turn.structured_outputs)
        assert admits(source, text)
        assert at_every_split(turn, text) == ("", "", calls)
        assert not admits(source, text.replace("days", "weeks"))
        assert admits(source, "Hello") == ("tool_choice" not in options)
