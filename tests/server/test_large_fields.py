"""Word lists, and JSON inside strings, under caps on time and memory."""

import json

import pytest

from tests.support.traffic import CHAT, COMPLETIONS, HELLO, capped, post, refusal

LISTS = {
    "bad_words": (16_384, lambda: [f"word{number}" for number in range(500_000)]),
    "logit_bias": (300_000, lambda: dict.fromkeys(map(str, range(900_000)), 1)),
    "stop_token_ids": (300_000, lambda: [7] * 15_000_000),
    "allowed_token_ids": (300_000, lambda: [7] * 15_000_000),
}


def refused(server, path, body, cpu_seconds=2, mebibytes=300):
    content = json.dumps(body, separators=",:")
    with capped(server, cpu_seconds, mebibytes):
        reply = server.http.post(path, content=content)
    assert reply.status_code == 400, reply.text[:1000]
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("field", LISTS)
@pytest.mark.wide(sample=1)
def test_a_huge_list_is_refused_naming_its_limit(tiny, field):
    limit, entries = LISTS[field]
    message = refused(tiny, CHAT, {"messages": HELLO, field: entries()})
    assert message.startswith(f"{field} has over {limit} ")


def test_so_is_one_inside_sampling_params(tiny):
    limit, entries = LISTS["bad_words"]
    nested = {"token_ids": [7], "sampling_params": {"bad_words": entries()}}
    assert refused(tiny, "/inference/v1/generate", nested).startswith(
        f"bad_words has over {limit} "
    )


def test_lists_at_their_limits_are_served(tiny):
    words = [f"word{number}" for number in range(16_384)]
    with capped(tiny, cpu_seconds=10, mebibytes=200):
        post(tiny, COMPLETIONS, prompt="a", bad_words=words, stop_token_ids=[7] * 300_000)


def test_a_list_counts_once_for_each_prompt(tiny):
    body = {"prompt": ["a"] * 2000, "logit_bias": dict.fromkeys(range(40_000), 1)}
    assert "in all" in refused(tiny, COMPLETIONS, body)


def test_a_small_request_does_not_grow_into_a_huge_list_of_tools(tiny):
    functions = [{"type": "function", "name": f"f{number}"} for number in range(2000)]
    group = {"type": "namespace", "name": "n", "tools": functions}
    for fields, words in [
        ({"description": "x " * 250_000}, "context"),
        ({"name": "n" * 10**5}, "256"),
    ]:
        assert words in refused(tiny, "/v1/responses", {"input": "a", "tools": [group | fields]})
    tools = [{"type": "memory_20250818", "name": "m"}] * 100_000
    assert "--max-tools" in refused(tiny, "/v1/messages", {"messages": HELLO, "tools": tools})


def test_the_choices_of_a_request_share_its_lists(tiny):
    worker = tiny.worker
    request = {"prompt": "a", "n": 500, "max_tokens": 1}

    def cpu_seconds(**lists):
        before = sum(worker.cpu_times()[:2])
        post(tiny, COMPLETIONS, **request, **lists)
        return sum(worker.cpu_times()[:2]) - before

    words = [f"word{number}" for number in range(16_384)]
    assert cpu_seconds(bad_words=words) < 2 * cpu_seconds() + 3  # a copy for each takes 10 s


def called(*arguments):
    calls = [{"id": "c", "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}], "max_tokens": 1}


def holding(count, value="[]"):
    return '{"a":[' + ",".join([value] * count) + "]}"


def test_ten_million_arrays_in_a_calls_arguments(tiny):
    text = holding(10_000_000)
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": text}
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": text}}
    for path, body in [
        (CHAT, called(text)),
        ("/tokenize", {"messages": [older]}),
        ("/v1/responses", {"input": [item]}),
        (CHAT, called(*[holding(100_000)] * 100)),
        (CHAT, called(holding(15_000_000, "7"))),
    ]:
        assert "--max-json-items" in refused(tiny, path, body)


def test_millions_of_numbers_in_what_a_template_would_print(tiny):
    data = {"a": [7] * 2_000_000}
    use = {"type": "tool_use", "id": "c", "name": "f", "input": data}
    for path, body in [
        ("/v1/messages", {"messages": [*HELLO, {"role": "assistant", "content": [use]}]}),
        (CHAT, {"messages": HELLO, "tools": [{"name": "f", "parameters": data}]}),
        (CHAT, {"messages": HELLO, "documents": [data]}),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": data}),
    ]:
        assert "--max-json-items" in refused(tiny, path, body)


def test_arguments_may_nest_as_deep_as_a_body_and_hold_any_text(tiny):
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    error = refusal(tiny.http.post(CHAT, json=called(nested(257))))
    assert "--max-json-depth" in error["message"]
    assert error["param"] == "messages[1].tool_calls[0].function.arguments"
    post(tiny, "/tokenize", **called(nested(256), json.dumps({"a": '\\"[,' * 300})))


@pytest.mark.parametrize("field", ["json", "structural_tag"])
def test_ten_million_arrays_in_a_schema_that_is_a_string(tiny, field):
    body = {"prompt": "a", "structured_outputs": {field: holding(10_000_000)}}
    assert "--max-schema-bytes" in refused(tiny, COMPLETIONS, body)
