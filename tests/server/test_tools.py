"""Tool calls and reasoning. A "forced" text is the only one that the model is allowed to write."""

import json

import pytest

from tests.support.server import Server
from tests.support.traffic import CHAT, HELLO, data_of, post, refusal, streamed


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def forced(text):
    return {"structured_outputs": {"choice": [text]}}


TOOLS = [tool("ping"), tool("say", text={"enum": ["hi", "bye"]})]


@pytest.fixture(scope="module")
def thinker(tiny_model, shared_data, tmp_path_factory):
    """Qwen3's template, from which both parsers are chosen, and a parser that breaks on "boom"."""
    [template] = (shared_data / "templates").glob("*Qwen3-0.6B*")
    plugin = tmp_path_factory.mktemp("plugin") / "breaking.py"
    plugin.write_text(
        "from selfright.text.parsers.hermes import Hermes\n"
        "from selfright.text.parsers.registry import register\n"
        "@register\n"
        "class Breaking(Hermes):\n"
        "    name = 'breaking'\n"
        "    def read(self, reader, tools, emit):\n"
        "        def checked(call):\n"
        "            if call.name == 'boom':\n"
        "                raise KeyError('the parser broke')\n"
        "            emit(call)\n"
        "        return super().read(reader, tools, checked)\n"
    )
    flags = [
        *("--chat-template", template, "--trust-request-chat-template"),
        *("--tool-parser-plugin", plugin, "--kv-cache-memory-bytes", "64M"),
        *("--default-chat-template-kwargs", '{"enable_thinking": false}', "--enable-log-requests"),
    ]
    with Server(tiny_model, *flags) as server:
        yield server


@pytest.fixture
def both_ways(spec):
    """The reply, once its stream has been found to say the same."""

    def ask(server, **request):
        request = {"messages": HELLO, "temperature": 0} | request
        whole = post(server, CHAT, **request)
        spec.validate(whole, "CreateChatCompletionResponse")
        *chunks, last = streamed(server, CHAT, **request, stream_options={"include_usage": True})
        for chunk in chunks:
            spec.validate(chunk, "CreateChatCompletionStreamResponse")
        [choice], deltas = whole["choices"], [chunk["choices"][0]["delta"] for chunk in chunks]
        for field in ("content", "reasoning", "reasoning_content"):
            assert "".join(d.get(field, "") for d in deltas) == (choice["message"].get(field) or "")
        calls = choice["message"].get("tool_calls", [])
        in_stream = [call for delta in deltas for call in delta.get("tool_calls", [])]
        assert [call["function"] for call in in_stream] == [call["function"] for call in calls]
        assert [call["index"] for call in in_stream] == list(range(len(calls)))
        assert len({call["id"] for call in calls + in_stream}) == 2 * len(calls)
        reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
        assert reasons == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
        details = whole["usage"]["completion_tokens_details"]
        assert last["usage"]["completion_tokens_details"] == details
        return {
            "calls": [
                (c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls
            ],
            "finish_reason": choice["finish_reason"],
            **choice["message"],
            **details,
        }

    return ask


def test_a_call_without_arguments_through_the_sdk(client, bystander):
    request = {"model": "smol", "messages": HELLO, "tools": TOOLS[:1]}
    request["extra_body"] = forced(hermes("ping"))
    with bystander(), client.chat.completions.stream(**request) as stream:
        replies = [stream.get_final_completion(), client.chat.completions.create(**request)]
    for reply in replies:
        [choice] = reply.choices
        [call] = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("ping", "{}")
        assert choice.finish_reason == "tool_calls" and not choice.message.content


def test_an_argument_that_holds_the_closing_tag(tiny, both_ways):
    reply = both_ways(tiny, tools=TOOLS, **forced(hermes("say", text="a </tool_call> b")))
    assert reply["calls"] == [("say", {"text": "a </tool_call> b"})]


def test_three_calls_the_first_without_arguments(tiny, both_ways):
    text = "\n".join([hermes("ping"), hermes("say", text="hi"), hermes("say", text="bye")])
    reply = both_ways(tiny, tools=TOOLS, **forced(text))
    assert reply["calls"] == [("ping", {}), ("say", {"text": "hi"}), ("say", {"text": "bye"})]
    assert (reply["finish_reason"], reply["content"]) == ("tool_calls", None)


def test_calls_that_are_cut_off_malformed_or_unwanted_are_text(tiny, both_ways):
    call = hermes("say", text="hi")
    cut = both_ways(tiny, tools=TOOLS, **forced(call), max_tokens=14)
    assert call.startswith(cut["content"]) and cut["finish_reason"] == "length"
    for text, choice in [("<tool_call>{oops}</tool_call>", "auto"), (call, "none")]:
        reply = both_ways(tiny, tools=TOOLS, tool_choice=choice, **forced(text))
        assert (reply["content"], reply["calls"], reply["finish_reason"]) == (text, [], "stop")


def test_a_demanded_call_is_made_even_by_a_model_that_babbles(tiny, both_ways):
    named = both_ways(
        tiny, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "say"}}
    )
    assert named["calls"] in ([("say", {"text": "hi"})], [("say", {"text": "bye"})])
    required = both_ways(tiny, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert len(required["calls"]) == 1 and required["finish_reason"] == "tool_calls"


def test_thinking_whole_cut_off_and_switched_off(thinker, both_ways):
    assert "Reasoning parser: qwen3" in thinker.log
    thought = forced("<think>\nOne and one make two, as is well known.\n</think>\n\nTwo.")
    whole = both_ways(thinker, **thought, reasoning_effort="low")
    assert whole["reasoning"].strip() == "One and one make two, as is well known."
    assert whole["content"] == "Two."

    cut = both_ways(thinker, **thought, reasoning_effort="low", max_tokens=12)
    assert cut["reasoning"] and whole["reasoning"].startswith(cut["reasoning"])
    assert (cut["content"], cut["finish_reason"], cut["reasoning_tokens"]) == (None, "length", 12)
    assert whole["reasoning_tokens"] > 12

    hidden = both_ways(thinker, **thought, reasoning_effort="low", include_reasoning=False)
    assert "reasoning" not in hidden and hidden["content"] == "Two."
    off = both_ways(thinker, **forced("Two."))
    assert "reasoning" not in off and (off["content"], off["reasoning_tokens"]) == ("Two.", 0)


def test_a_request_overrides_the_default_template_variables(thinker):
    def thinks(**fields):
        ids = post(thinker, f"{CHAT}/render", messages=HELLO, **fields)["token_ids"]
        return "</think>" not in post(thinker, "/detokenize", tokens=ids)["prompt"]

    assert not thinks() and not thinks(reasoning_effort="none")
    assert thinks(reasoning_effort="high") and thinks(
        chat_template_kwargs={"enable_thinking": True}
    )


def test_a_broken_parser_or_template_fails_only_its_own_request(thinker):
    request = {"messages": HELLO, "tools": [tool("boom")], **forced(hermes("boom"))}
    assert "the parser broke" in refusal(thinker.http.post(CHAT, json=request), 500)["message"]
    stream = thinker.http.post(CHAT, json=request | {"stream": True})
    assert "the parser broke" in data_of(stream.text.split("\n"))[-1]["error"]["message"]
    for template in ("{{ 1 / 0 }}", "{% if %}", "{{ messages.__class__.__mro__[1].mro() }}"):
        refusal(thinker.http.post(CHAT, json={"messages": HELLO, "chat_template": template}))
    own = {"chat_template": "{{ messages[0].content }}", "request_id": "mine"}
    reply = post(thinker, CHAT, messages=HELLO, max_tokens=1, **own)
    assert (reply["id"], reply["usage"]["prompt_tokens"]) == ("chatcmpl-mine", 1)
    assert "Request 'chatcmpl-mine': 1 prompt tokens" in thinker.log
