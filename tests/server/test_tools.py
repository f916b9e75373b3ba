"""Tool calls and reasoning. A "forced" text is the only one that the model is allowed to write."""

import json
from functools import partial
from operator import itemgetter

import anthropic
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
        "    recognises = classmethod(lambda cls, template: '<function=' not in template)\n"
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
        pieces = [call for delta in deltas for call in delta.get("tool_calls", [])]
        in_stream = [piece for piece in pieces if "id" in piece]
        for piece in pieces:
            if "id" not in piece:
                assert piece["function"].keys() == {"arguments"}
                in_stream[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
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
            "pieces": len(pieces),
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
    assert hidden["reasoning"] is None and hidden["content"] == "Two."
    off = both_ways(thinker, **forced("Two."))
    assert off["reasoning"] is None and (off["content"], off["reasoning_tokens"]) == ("Two.", 0)


QWEN35_CALL = (
    "<tool_call>\n<function=say>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
).format
SAY, LONG = [tool("say", text={"type": "string"})], "a long text, " * 7 + "and more."


@pytest.fixture(scope="module")
def qwen35(shared_data):
    """Request fields that swap in Qwen3.5's template, and with it its parsers."""
    return {"chat_template": (shared_data / "templates" / "Qwen3.5-4B.jinja").read_text()}


def in_pieces(ask, count):
    """A front end that falls behind its worker, as on a busy machine, may send all in one piece."""
    replies = (ask() for _ in range(5))
    reply = next((reply for reply in replies if count(reply) > 1), None)
    assert reply is not None, "the argument always came whole"
    return reply


def test_a_long_argument_comes_in_pieces(thinker, both_ways, qwen35):
    for fields in (forced(hermes("say", text=LONG)), forced(QWEN35_CALL(LONG)) | qwen35):
        reply = in_pieces(partial(both_ways, thinker, tools=SAY, **fields), itemgetter("pieces"))
        assert reply["calls"] == [("say", {"text": LONG})]


def test_a_call_before_the_end_of_the_thought(thinker, both_ways, qwen35):
    text = f"I should say it.\n{QWEN35_CALL('hi')}\n</think>"
    reply = both_ways(thinker, tools=SAY, reasoning_effort="low", **forced(text), **qwen35)
    assert (reply["reasoning"], reply["content"]) == ("I should say it.", None)
    assert (reply["calls"], reply["finish_reason"]) == ([("say", {"text": "hi"})], "tool_calls")


def test_a_stop_string_and_logprobs_pass_over_a_hidden_thought(thinker):
    request = {"messages": HELLO, "reasoning_effort": "low", "include_reasoning": False}
    request |= forced("<think>Odd. Hm.</think> Two. Three.") | {"stop": ".", "logprobs": True}
    [choice] = post(thinker, CHAT, **request, temperature=0)["choices"]
    assert choice["message"]["content"] == "Two"
    spelt = "".join(token["token"] for token in choice["logprobs"]["content"])
    assert spelt.removeprefix("<think") == " Two."  # here the marker is several tokens


@pytest.mark.parametrize("limit", [45, 400])
def test_a_call_streams_in_messages_and_responses_even_if_it_is_cut_off(thinker, limit):
    extra = {"extra_body": forced(hermes("say", text=LONG)) | {"temperature": 0}}
    function, is_whole = SAY[0]["function"], limit == 400
    request = {"model": thinker.model, "max_tokens": limit, "messages": HELLO, **extra}
    request["tools"] = [{"name": "say", "input_schema": function["parameters"]}]
    client = anthropic.Anthropic(base_url=thinker.url, api_key="unused", max_retries=0)
    with client, client.messages.stream(**request) as stream:
        for message in (stream.get_final_message(), client.messages.create(**request)):
            [block] = message.content
            assert block.input == ({"text": LONG} if is_whole else {})
            assert message.stop_reason == ("tool_use" if is_whole else "max_tokens")

    added = {"type": "additional_tools", "role": "developer"}
    added["tools"] = [{"type": "function", **function}]
    request = {"model": thinker.model, "max_output_tokens": limit, **extra}

    def pieces_of(events):
        return [e.delta for e in events if e.type == "response.function_call_arguments.delta"]

    with thinker.openai() as client:
        ask = partial(client.responses.create, **request, input=[added, *HELLO], stream=True)
        events = in_pieces(lambda: list(ask()), lambda events: len(pieces_of(events)))
        without = client.responses.create(**request | {"max_output_tokens": 1}, input=HELLO)
    pieces = pieces_of(events)
    [item], usage = events[-1].response.output, events[-1].response.usage
    assert usage.input_tokens > without.usage.input_tokens + 20
    assert (item.type, item.name, item.arguments) == ("function_call", "say", "".join(pieces))
    assert item.status == ("completed" if is_whole else "incomplete")
    assert json.dumps({"text": LONG}).startswith(item.arguments)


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
    assert thinker.log_with("Request 'chatcmpl-mine': 1 prompt tokens")
