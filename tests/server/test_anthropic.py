"""The Messages API, through the official SDK."""

import json

import anthropic
import pytest

HI = [{"role": "user", "content": "Hi"}]
PING = {"name": "ping", "input_schema": {"type": "object", "properties": {}}}
SCHEMA = {
    "type": "object",
    "properties": {"on": {"enum": [7]}},
    "required": ["on"],
    "additionalProperties": False,
}


def connect(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120)


@pytest.fixture(scope="module")
def client(tiny):
    with connect(tiny) as client:
        yield client


def both(client, forced=None, extra=None, **request):
    """The whole message, having checked that the SDK builds the same one from the stream."""
    constraint = {"structured_outputs": {"choice": [forced]}} if forced else {}
    request = {"model": "", "max_tokens": 200, "messages": HI, **request}
    request["extra_body"] = {"temperature": 0, **constraint, **(extra or {})}
    raw = client.messages.with_raw_response.create(**request).http_response.json()
    whole = anthropic.types.Message.model_validate(raw)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        usage = message.usage
        blocks = [b.model_dump(exclude={"id"}, exclude_none=True) for b in message.content]
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, counts

    assert essence(streamed) == essence(whole)
    return whole


def assert_same_prompt(tiny, client, chat, **request):
    """A random model's greedy text changes with any change to its prompt."""
    expected = tiny.http.post(
        "/v1/chat/completions", json={"max_tokens": 6, "temperature": 0, **chat}
    ).json()
    reply = both(client, max_tokens=6, **request)
    assert reply.content[0].text == expected["choices"][0]["message"]["content"]
    counted = client.messages.count_tokens(model="", **request).input_tokens
    used = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert counted == used == expected["usage"]["prompt_tokens"]


def test_a_real_model_answers(server):
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    with connect(server) as client:
        reply = both(client, model="smol", messages=asked)
    assert "Paris" in reply.content[0].text and reply.stop_reason == "end_turn"


def test_each_way_to_stop_has_its_reason(client):
    stopped = both(client, "one, two, three", stop_sequences=[" two,"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " two,")
    assert stopped.content[0].text == "one,"
    assert both(client, max_tokens=2).stop_reason == "max_tokens"
    assert both(client, extra={"logit_bias": {"2": 100}}).content[0].text == ""


def test_thinking_text_and_tool_use_are_blocks_in_order(server):
    call = '<tool_call>{"name": "ping", "arguments": %s}</tool_call>'
    text = "<think>Hm.</think>On it." + call % "{}" + call % '{"to": "é"}'
    with connect(server) as client:
        reply = both(
            client, text, tools=[PING], thinking={"type": "enabled", "budget_tokens": 1024}
        )
    thought, said, first, second = reply.content
    assert (thought.thinking, said.text, reply.stop_reason) == ("Hm.", "On it.", "tool_use")
    assert (first.input, second.input) == ({}, {"to": "é"}) and first.id != second.id
    assert thought.signature and reply.usage.output_tokens_details.thinking_tokens > 0


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "set"}])
def test_a_forced_tool_is_called(client, choice):
    tools = [{"name": "set", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "w"}]
    reply = both(client, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
    assert [(block.name, block.input) for block in reply.content] == [("set", {"on": 7})]


def test_an_output_format_is_enforced(client):
    reply = both(client, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert json.loads(reply.content[0].text) == {"on": 7}


def test_tool_results_have_the_prompt_of_the_same_chat(tiny, client):
    use = {"type": "tool_use", "id": "t1", "name": "ping", "input": {"n": 1}}
    result = {
        "type": "tool_result",
        "tool_use_id": "t1",
        "content": [{"type": "text", "text": "no"}],
    }
    turns = [
        *HI,
        {"role": "assistant", "content": [{"type": "text", "text": "Sure."}, use]},
        {"role": "user", "content": [result | {"is_error": True}]},
        {"role": "user", "content": "Again"},
    ]
    call = {"id": "t1", "function": {"name": "ping", "arguments": '{"n": 1}'}}
    chat = {
        "tools": [{"function": {"name": "ping", "parameters": PING["input_schema"]}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            *HI,
            {"role": "assistant", "content": "Sure.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "t1", "content": "Error:\nno"},
            {"role": "user", "content": "Again"},
        ],
    }
    assert_same_prompt(tiny, client, chat, system="Be brief.", tools=[PING], messages=turns)


def test_a_system_turn_inside_messages_reaches_the_prompt(tiny, client):
    turns = [*HI, {"role": "system", "content": "Answer in French."}, *HI]
    assert_same_prompt(tiny, client, {"messages": turns}, messages=turns)


def test_a_last_assistant_turn_is_continued(tiny, client):
    turns = [*HI, {"role": "assistant", "content": "Well,"}]
    chat = {"messages": turns, "continue_final_message": True}
    assert_same_prompt(tiny, client, chat, messages=turns)


def test_a_changing_billing_header_does_not_spoil_the_prefix_cache(client):
    def usage(stamp):
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};", "Stay afloat. " * 50]
        system = [
            {"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in texts
        ]
        return client.messages.create(model="", max_tokens=1, system=system, messages=HI).usage

    first, second = usage("a1"), usage("b2")
    assert first.input_tokens > 150 and second.cache_read_input_tokens > 150
    assert second.input_tokens <= 16


def user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"messages": []}, 400, "messages"),
        ({"max_tokens": -1}, 400, "max_tokens"),
        ({"model": "claude"}, 404, "'claude'"),
        ({"system": "word " * 5000}, 400, "prompt is too long"),
        ({"tool_choice": {"type": "tool"}, "tools": [PING]}, 400, "tool_choice.name"),
        ({"mcp_servers": [{"name": "x"}]}, 400, "mcp_servers"),
        (user({"type": "text"}), 400, "messages[0].content[0].text"),
        (user({"type": "audio"}), 400, "messages[0].content[0].type"),
        (user({"type": "document", "source": {"type": "base64", "data": ""}}), 400, "PDF"),
    ],
)
def test_errors_come_in_anthropics_envelope(tiny, fields, status, words):
    request = {"max_tokens": 1, "messages": HI, "stream": True, **fields}
    reply = tiny.http.post("/v1/messages", json=request)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert reply.status_code == status and words in error.message
    assert error.type == ("not_found_error" if status == 404 else "invalid_request_error")
