"""Conversations that a template would reject or garble, and thoughts kept apart from answers."""

import msgspec
import pytest

from selfright.sampling_params import SamplingParams, ThoughtMarkers
from selfright.server.anthropic.bodies import MessagesRequest
from selfright.server.anthropic.request import to_chat_request
from selfright.server.responses import request as responses
from selfright.server.responses.bodies import ResponsesRequest
from selfright.server.responses.tools import ToolSet
from selfright.text.chat.prompt import render_chat
from selfright.text.chat.reply import ChatFormat
from selfright.text.detokenizer import Detokenizer
from selfright.text.parsers.events import Content, Reasoning
from tests.text.test_chat import QWEN3, QWEN35, R1, TOOLS, V31, call, every_template, says

ALTERNATING = """
{%- for m in messages if m.role != 'system' and m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('Alternate.') }}{% endif %}
{%- endfor %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"""
RESULT = says("tool", "sunny", tool_call_id="a")


@pytest.fixture
def render(tokenizer, templates):
    return lambda name, messages, **more: (
        render_chat(tokenizer, messages, chat_template=templates.get(name, name), **more).text
    )


def anthropic(*turns, **fields):
    body = {"model": "m", "max_tokens": 1, "messages": list(turns), **fields}
    return to_chat_request(msgspec.convert(body, MessagesRequest), {}).messages


@every_template
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ('{"text": "half a no', {"text": "half a no"}),
        ('{"a": [1, {"b": "c"}, "d\\', {"a": [1, {"b": "c"}, "d"]}),
        ("{'a': True,}", {"a": True}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ("Oslo", {"arguments": "Oslo"}),
        ('{"a": 1}{"a": 2}', {"arguments": '{"a": 1}{"a": 2}'}),
    ],
)
def test_faulty_arguments_in_the_history(render, name, written, shown):
    def prompt(arguments):
        called = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
        return render(name, [says("user", "?"), says("assistant", "", tool_calls=[called]), RESULT])

    assert "sunny" in prompt(written)
    assert prompt(written) == prompt(shown)


@every_template
@pytest.mark.parametrize("called", [False, True])
def test_a_conversation_without_a_user(render, name, called):
    turns = [says("system", "Watch the sky.")]
    turns += [says("assistant", "", tool_calls=[call("a", city="Oslo")]), RESULT] if called else []
    prompt = render(name, turns, tools=TOOLS)
    assert all(text in prompt for text in ["Watch the sky.", "Oslo", "sunny"][: len(turns)])


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        ("user assistant user", "<user>0<assistant>1<user>2"),
        ("assistant user", "<user><assistant>0<user>1"),
        ("user user assistant assistant user", "<user>0\n\n1<assistant>2\n\n3<user>4"),
    ],
)
def test_roles_are_made_to_alternate_only_where_they_must(render, roles, prompt):
    turns = [says(role, str(at)) for at, role in enumerate(roles.split())]
    assert render(ALTERNATING, turns) == prompt


def test_a_user_may_speak_straight_after_a_result(render):
    turns = [says("user", "?"), says("assistant", "", tool_calls=[call("a")]), RESULT]
    prompt = render(ALTERNATING, [*turns, says("user", "And?")])
    assert prompt == render(ALTERNATING, turns) + "<assistant><user>And?"


@every_template
def test_a_late_system_turn_leaves_the_earlier_prompt_as_it_was(render, name):
    turns = [says(role, f"Turn {at}. " * 9) for at, role in enumerate(["user", "assistant"] * 5)]
    turns.append(says("user", "Last."))
    before = render(name, anthropic(*turns, system="First."))
    after = render(name, anthropic(*turns, says("system", "Late."), system="First."))
    assert after.index("Last.") < after.index("Late.")
    assert after.startswith(before[: before.index("Last.")])


@every_template
def test_neighbouring_turns_and_blocks_stay_apart(render, name):
    blocks = [{"type": "text", "text": text} for text in ("56", "78")]
    prompt = render(name, anthropic(says("user", "12"), says("user", "34"), system=blocks))
    assert "12\n34" in prompt and "56\n78" in prompt


def test_a_model_that_knows_no_tools_is_told_when_to_stop_and_its_prompt_only_grows(render):
    asked = [says("system", "Be brief."), says("user", "Rain?")]
    first = render(None, asked, tools=TOOLS)
    places = ["Be brief.", "<Météo>", "<tool_call>", "general knowledge", "Rain?"]
    assert sorted(places, key=first.index) == places
    called = says("assistant", "", tool_calls=[call("a", city="Oslo")])
    second = render(None, [*asked, called, RESULT], tools=TOOLS)
    assert second.startswith(first + "<tool_call>[{")
    assert "</tool_response>\n\nIf this is all that you need, answer" in second
    assert render(None, [*asked, *[called, RESULT] * 2], tools=TOOLS).startswith(second)


def test_a_message_from_another_agent(render):
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count."},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    body = msgspec.convert({"input": [item]}, ResponsesRequest)
    chat = responses.to_chat_request(body, [], body.input, ToolSet(body))
    assert "user\nTask:\nCount." in render(QWEN35, chat.messages)


@pytest.mark.parametrize("name", [QWEN3, QWEN35, R1, V31])
def test_an_unfinished_thought_is_carried_on(templates, with_template, name):
    turn = ChatFormat(with_template(templates[name])).prepare(
        [says("user", "?"), says("assistant", "", reasoning="One and")],
        add_generation_prompt=False,
        continue_final_message=True,
    )
    assert turn.prompt.text.endswith(("<think>\nOne and", "<think>One and"))
    assert turn.parser().feed(" one.\n</think>\n\nTwo.") == [Reasoning(" one."), Content("Two.")]


@pytest.mark.parametrize(
    ("begun", "stop", "text", "kept"),
    [
        (True, "END", "a END b</think>c END d", "a END b</think>c "),
        (False, "\n", "<think>\na\n</think>\n\nb\nc", "<think>\na\n</think>\n\nb"),
        (False, "END", "a END b", "a "),
        (None, "END", "<think>a END b", "<think>a "),  # a completion
        (True, "</think>", "a</think>b", "a"),
    ],
)
def test_a_stop_string_is_meant_for_the_answer(tokenizer, begun, stop, text, kept):
    markers = ThoughtMarkers("<think>", ("</think>",), begun)
    detokenizer = Detokenizer(tokenizer, SamplingParams(stop=[stop], thought_markers=markers))
    assert "".join(map(detokenizer.add, tokenizer.encode(text))) == kept
    assert detokenizer.stop == stop
