import json
import math

import pytest
from pydantic import BaseModel

from tests.support.checkpoints import random_checkpoint
from tests.support.pictures import data_url, encoded, picture
from tests.support.server import Server
from tests.support.traffic import CHAT, HELLO, post, refusal, streamed

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def prompt_of(server, messages, **fields):
    ids = post(server, f"{CHAT}/render", messages=messages, **fields)["token_ids"]
    return post(server, "/detokenize", tokens=ids)["prompt"]


def test_a_chat_whole_and_streamed(server, client, spec):
    request = {"model": "smol", "messages": FRANCE, "temperature": 0, "max_completion_tokens": 9}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    spec.validate(whole.to_dict(), "CreateChatCompletionResponse")
    [choice] = whole.choices
    assert "Paris" in choice.message.content
    assert len(choice.logprobs.content) == whole.usage.completion_tokens
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode().startswith(choice.message.content)
    for entry in choice.logprobs.content:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert second.logprob <= best.logprob

    with client.chat.completions.stream(**request) as stream:
        for event in stream:
            if event.type == "chunk":
                spec.validate(event.chunk.to_dict(), "CreateChatCompletionStreamResponse")
        [joined] = stream.current_completion_snapshot.choices
    assert (joined.message.role, joined.message.content) == ("assistant", choice.message.content)
    assert joined.finish_reason == choice.finish_reason
    assert [e.logprob for e in joined.logprobs.content] == [
        e.logprob for e in choice.logprobs.content
    ]


def test_many_spellings_give_the_plain_prompt(server):
    def said(content, role="user"):
        return {"role": role, "content": content}

    plain = prompt_of(server, HELLO)
    assert plain.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert prompt_of(server, HELLO, stop=None, tools=None, n=None, tool_choice=None) == plain
    assert prompt_of(server, HELLO, tools=[], response_format={"type": "text"}) == plain
    assert prompt_of(server, [said([{"type": "text", "text": "Hello"}])]) == plain
    silent = prompt_of(server, [*HELLO, said("", "assistant"), *HELLO])
    for turn in (said(None, "assistant"), {"role": "assistant"}):
        assert prompt_of(server, [*HELLO, turn, *HELLO]) == silent
    system = prompt_of(server, [said("Be brief.", "system"), *HELLO])
    assert prompt_of(server, [said("Be brief.", "developer"), *HELLO]) == system != plain


def test_continuing_a_message(server):
    messages = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    request = {"continue_final_message": True, "temperature": 0, "max_tokens": 1}
    assert prompt_of(server, messages, **request).endswith("France is")
    [choice] = post(server, CHAT, messages=messages, **request, echo=True)["choices"]
    assert choice["message"]["content"] == "The capital of France is Paris"


def test_only_include_usage_adds_a_last_chunk(tiny, spec):
    request = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True, "n": 2}
    for options in ({}, None, {"include_usage": False}, {"continuous_usage_stats": True}):
        chunks = streamed(tiny, CHAT, **request, stream_options=options)
        assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    *chunks, last = streamed(tiny, CHAT, **request, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 6
    spec.validate(last, "CreateChatCompletionStreamResponse")
    always = {"include_usage": True, "continuous_usage_stats": True}
    chunks = streamed(tiny, CHAT, **request, stream_options=always)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 6


def test_twenty_logprobs_where_one_token_is_allowed(server, bystander):
    request = {"messages": HELLO, "max_tokens": 2, "logprobs": True, "top_logprobs": 20}
    with bystander():
        for only in ({"allowed_token_ids": [4000]}, {"guided_choice": ["x"]}):
            [choice] = post(server, CHAT, **request, **only)["choices"]
            for entry in choice["logprobs"]["content"]:
                assert len(entry["top_logprobs"]) == 20
                assert all(math.isfinite(e["logprob"]) for e in [entry, *entry["top_logprobs"]])


def test_a_schema_with_a_large_maximum(server, bystander):
    schema = {"type": "integer", "minimum": 80_000_000_000, "maximum": 90_000_000_000}
    wanted = {"type": "json_schema", "json_schema": {"name": "count", "schema": schema}}
    with bystander():
        [choice] = post(server, CHAT, messages=HELLO, response_format=wanted, seed=1)["choices"]
    assert 80_000_000_000 <= json.loads(choice["message"]["content"]) <= 90_000_000_000


def test_the_sdk_parses_a_strict_schema(client):
    class Verdict(BaseModel):
        is_city: bool

    reply = client.chat.completions.parse(
        model="smol", messages=FRANCE, response_format=Verdict, temperature=0, max_tokens=40
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"structured_outputs": {"regex": "ab{2}"}}, "abb"),
        ({"structured_outputs": {"grammar": 'root ::= "c" "d"'}}, "cd"),
        ({"structured_outputs": {"json": '{"const": 5}'}}, "5"),
        ({"guided_json": {"const": "e"}}, '"e"'),
        ({"guided_regex": "f{3}"}, "fff"),
        ({"guided_choice": ["only"]}, "only"),
        ({"guided_grammar": 'start: "g"'}, "g"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "{"),
    ],
)
def test_every_way_to_constrain_a_reply(tiny, fields, expected):
    [choice] = post(tiny, CHAT, messages=HELLO, seed=0, **fields)["choices"]
    text = choice["message"]["content"]
    assert text == expected or ("max_tokens" in fields and text.startswith(expected))


def test_images_reach_the_model_and_have_limits():
    def about(image):
        part = {"type": "image_url", "image_url": {"url": data_url(encoded(image))}}
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        return {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True}

    model = random_checkpoint("qwen3_5", tokenizer=True)
    # Three of SmolLM2's spare tokens have the ids that this model takes for an image's.
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '<repo_name><file_sep><reponame>' }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    flags = ("--chat-template", template, "--max-image-pixels", 20000)
    with Server(model, *flags, "--kv-cache-memory-bytes", "64M") as server:
        image = picture(64, 96)
        first, again, other = (
            post(server, CHAT, **about(i)) for i in (image, image, image.rotate(180))
        )
        assert first["choices"] == again["choices"] != other["choices"]
        counted = post(server, "/tokenize", messages=about(image)["messages"])["count"]
        assert counted == first["usage"]["prompt_tokens"]
        too_large = server.http.post(CHAT, json=about(picture(100, 201)))
        assert "--max-image-pixels" in refusal(too_large)["message"]
