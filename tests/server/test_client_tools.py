"""Tools that a vendor defines and the client runs, against the types of the vendors' SDKs."""

import json
import re
import typing

import openai
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command, BetaToolUnionParam
from openai.types.responses import ResponseOutputItem, ToolParam
from pydantic import TypeAdapter

from selfright.protocol.errors import RequestError
from selfright.server.anthropic.bodies import ToolDefinition
from selfright.server.anthropic.tools import offered_tools
from selfright.server.http.fields import to_body
from selfright.server.responses.bodies import ResponsesRequest
from selfright.server.responses.tools import ToolSet
from tests.server.test_anthropic import connect
from tests.server.test_responses import call, forced, without_ids
from tests.support.traffic import HELLO


def types_in(union):
    for kind in typing.get_args(union):
        written = str(kind.__annotations__["type"])
        yield from re.findall(r"""['"]([a-z_0-9]+)['"]""", written)


def test_each_of_anthropics_types_is_offered_or_refused_unless_it_is_hosted():
    outcomes = {}
    for kind in types_in(BetaToolUnionParam):
        tool = ToolDefinition(type=kind, name="t", display_width_px=8, display_height_px=6)
        try:
            outcomes[kind] = "offered" if list(offered_tools([tool])) else "skipped"
        except RequestError as error:
            outcomes[kind] = error.param
    hosted = ("web_", "code_execution_", "tool_search_tool_", "advisor_")
    for kind, outcome in outcomes.items():
        if re.match(r"custom|(bash|text_editor|memory|computer)_\d", kind):
            assert outcome == "offered", kind
        else:
            assert outcome == ("skipped" if kind.startswith(hosted) else "tools[0].type"), kind
    assert outcomes["bash_20250124"] == "offered"


def test_the_memory_tool_has_the_fields_of_the_sdks_commands():
    [tool] = offered_tools([ToolDefinition(type="memory_20250818", name="memory")])
    properties = tool["function"]["parameters"]["properties"]
    commands = TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    assert set(properties) == {name for each in commands for name in each["properties"]}
    named = {each["properties"]["command"]["const"] for each in commands}
    assert set(properties["command"]["enum"]) == named


def test_each_of_openais_types_is_offered_or_refused_unless_it_is_hosted():
    offered, skipped = set(), set()
    for kind in types_in(ToolParam):
        tool = {"type": kind, "name": "t", "tools": [{"type": "function", "name": "f"}]}
        tool |= {"execution": "client"} if kind in ("tool_search", "video_read") else {}
        try:
            tools, _ = ToolSet(to_body({"tools": [tool]}, [ResponsesRequest])).for_chat()
        except RequestError as error:
            assert error.param == "tools[0].type"
        else:
            (offered if tools else skipped).add(kind)
    assert offered >= {"shell", "local_shell", "apply_patch", "computer", "tool_search"}
    assert {kind for kind in skipped if not kind.startswith("web_search")} == {
        *("file_search", "code_interpreter", "image_generation", "mcp", "clock"),
        "programmatic_tool_calling",
    }


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "view", "path": "a"}),
    ],
)
def test_a_call_of_anthropics_tool_comes_back_as_tool_use(tiny, kind, name, arguments):
    request = {"model": "", "messages": HELLO, "tools": [{"type": kind, "name": name}]}
    with connect(tiny) as client:
        text = forced(call(name, **arguments))
        [block] = client.messages.create(**request, max_tokens=99, extra_body=text).content
    assert (block.type, block.name, block.input) == ("tool_use", name, arguments)


PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b"}
RAN = [{"stdout": "a.py", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}]
# For each type: the model's arguments, a part of its item, and the client's answer.
ROUND_TRIPS = {
    "shell": ({"commands": ["ls"]}, '"commands": ["ls"]', {"output": RAN}),
    "local_shell": ({"command": ["ls"]}, '"command": ["ls"]', {"output": "a.py"}),
    "apply_patch": (PATCH, '"path": "a.py"', {"status": "failed", "output": "No a.py"}),
    "computer": ({"type": "click", "x": 1, "y": 2}, '"x": 1, "y": 2', None),
}


@pytest.mark.parametrize("kind", ROUND_TRIPS)
def test_a_call_of_openais_tool_comes_back_as_its_own_item(tiny, kind):
    arguments, shown, answer = ROUND_TRIPS[kind]
    text = f"<tool_call>\n{json.dumps({'name': kind, 'arguments': arguments})}\n</tool_call>"
    request = {"model": "", "input": "Hi", "tools": [{"type": kind}]}
    with tiny.openai() as client:
        first = client.responses.create(**request, extra_body=forced(text))
        with client.responses.stream(**request, extra_body=forced(text)) as stream:
            events = [event.to_dict() for event in stream]
        [item] = first.to_dict()["output"]
        TypeAdapter(ResponseOutputItem).validate_python(item)
        assert item["type"] == f"{kind}_call" and shown in json.dumps(item)
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert without_ids(done) == without_ids([item])
        if answer is None:  # a picture, which this model cannot take
            return
        result = {"type": f"{kind}_call_output", "call_id": item["call_id"], **answer}
        ways = [
            {"input": [result], "previous_response_id": first.id},
            {"input": [{"role": "user", "content": "Hi"}, first.output[0], result]},
        ]
        stored, replayed = (
            client.responses.create(**request | way, max_output_tokens=3, temperature=0)
            for way in ways
        )
    assert stored.output_text == replayed.output_text
    assert stored.usage.input_tokens == replayed.usage.input_tokens
    assert stored.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens // 4


def test_a_demanded_call_is_held_to_the_published_schema(tiny):
    quotes = {
        "logit_bias": {"18": 8, "1799": 9, "109": 7}
    }  # so that a random model ends its strings
    with tiny.openai() as client:
        reply = client.responses.create(
            input="Hi",
            tools=[{"type": "apply_patch"}, {"type": "shell"}],
            tool_choice={"type": "apply_patch"},
            temperature=0,
            max_output_tokens=200,
            extra_body=quotes,
        )
    [item] = reply.to_dict()["output"]
    assert TypeAdapter(ResponseOutputItem).validate_python(item).type == "apply_patch_call"


def test_a_custom_tools_grammar_is_enforced(tiny):
    def create(definition, syntax="regex"):
        wanted = {"type": "grammar", "syntax": syntax, "definition": definition}
        return client.responses.create(
            input="Hi",
            tools=[{"type": "custom", "name": "at", "format": wanted}],
            tool_choice={"type": "custom", "name": "at"},
            extra_body={"seed": 1},
        )

    with tiny.openai() as client:
        for definition in (r'"\d{2}:\d{2}"|noon', r"^\d{2}$"):
            assert re.fullmatch(definition, create(definition).output[0].input)
        with pytest.raises(openai.BadRequestError):
            create("(")
        lines = create('start: line~2\nline: ("up" | "down") "\\n"', "lark").output[0].input
        assert re.fullmatch(r"((up|down)\n){2}", lines)
        with pytest.raises(openai.BadRequestError, match="'line' is not defined"):
            create("start: line", "lark")
