"""gpt-oss's format on each wire format, through the SDKs. Its marks are special tokens here too."""

import json

import anthropic
import pytest

from tests.server.test_tools import forced
from tests.support.server import Server
from tests.support.traffic import HELLO
from tests.text.real_templates import chat_template

SPARE = ("<repo_name>", "<reponame>", "<file_sep>", "<filename>", "<gh_stars>")
MARKS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")
THOUGHT = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant"
ANSWER = forced(f"{THOUGHT}<|channel|>final<|message|>Two.")
CALL = '<|channel|>commentary to=functions.say <|constrain|>json<|message|>{"text": "hi"}'
SAY = {"type": "object", "properties": {"text": {"enum": ["hi"]}}, "required": ["text"]}


@pytest.fixture(scope="module")
def harmony(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (tiny_model / name).read_text()
        for spare, mark in zip(SPARE, MARKS, strict=True):
            text = text.replace(spare, mark)
        (folder / name).write_text(text)
    (folder / "chat_template.jinja").write_text(chat_template("trl/gptoss"))
    with Server(tiny_model, "--tokenizer", folder, "--kv-cache-memory-bytes", "64M") as server:
        yield server


def test_chat(harmony):
    with harmony.openai() as client:
        ask = {"model": client.models.list().data[0].id, "messages": HELLO, "temperature": 0}
        whole = client.chat.completions.create(**ask, extra_body=ANSWER, reasoning_effort="high")
        assert (whole.choices[0].message.reasoning, whole.choices[0].message.content) == (
            "Easy.",
            "Two.",
        )
        stopped = client.chat.completions.create(**ask, extra_body=ANSWER, stop=["final", "."])
        assert stopped.choices[0].message.content == "Two"
        assert 4 < whole.usage.completion_tokens_details.reasoning_tokens < 10
        chunks = client.chat.completions.create(**ask, extra_body=ANSWER, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Two."

        # With these, the random weights write the reply, and would think for ever.
        ask["extra_body"] = {"thinking_token_budget": 3}
        shape = {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": SAY | {"additionalProperties": False}},
        }
        [choice] = client.chat.completions.create(**ask, response_format=shape).choices
        assert json.loads(choice.message.content) == {"text": "hi"}
        tools = [{"type": "function", "function": {"name": "say", "parameters": SAY}}]
        [choice] = client.chat.completions.create(
            **ask, tools=tools, tool_choice="required"
        ).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"text": "hi"}')


def test_responses(harmony):
    ask = {"tools": [{"type": "function", "name": "say", "parameters": SAY}], "instructions": "Go."}
    said = [{"role": "developer", "content": "Be brief."}, *HELLO]
    with harmony.openai() as client:
        first = client.responses.create(input=said, **ask, extra_body=forced(THOUGHT + CALL))
        thought, call = first.output
        assert (thought.content[0].text, call.name) == ("Easy.", "say")
        said += [*first.to_dict()["output"]]
        said.append({"type": "function_call_output", "call_id": call.call_id, "output": "Said."})
        with client.responses.stream(
            model=first.model, input=said, **ask, extra_body=ANSWER
        ) as stream:
            assert stream.get_final_response().output_text == "Two."


def test_messages(harmony):
    ask = {"max_tokens": 2000, "messages": HELLO, "tools": [{"name": "say", "input_schema": SAY}]}
    with harmony.openai() as client:
        ask["model"] = client.models.list().data[0].id
    with anthropic.Anthropic(base_url=harmony.url, api_key="unused") as client:
        thinking = {"type": "enabled", "budget_tokens": 1024}
        with client.messages.stream(
            **ask, thinking=thinking, extra_body=forced(THOUGHT + CALL)
        ) as stream:
            reply = stream.get_final_message()
    thought, call = reply.content
    assert (thought.thinking, call.input, reply.stop_reason) == (
        "Easy.",
        {"text": "hi"},
        "tool_use",
    )
