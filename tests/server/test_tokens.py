"""The token routes, and the routes that describe the server."""

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from selfright import __version__
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, post, refusal, streamed

GENERATE = "/inference/v1/generate"


def test_tokenize_agrees_with_the_checkpoints_tokenizer(server, smollm):
    from tokenizers import Tokenizer

    text = "Naïve ☃ <|im_end|>" + " word" * 5000  # counting is not bound by the context
    expected = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text)
    reply = post(server, "/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["token_strs"]) == (expected.ids, expected.tokens)
    assert (reply["count"], reply["max_model_len"]) == (len(expected.ids), 4096)
    assert post(server, "/detokenize", tokens=expected.ids) == {"prompt": text}
    assert post(server, "/tokenize", prompt="")["tokens"] == []


def test_tokenizer_info_needs_its_flag(server, tiny):
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    error = refusal(tiny.http.get("/tokenizer_info"), 404)
    assert "--enable-tokenizer-info-endpoint" in error["message"]


def test_what_is_rendered_generates_what_the_request_would_have(tiny):
    fields = {"seed": 2, "max_tokens": 6, "guided_regex": "[a-z ]+", "logit_bias": {"300": 2}}
    direct = post(tiny, CHAT, messages=HELLO, **fields, return_token_ids=True)
    rendered = post(tiny, f"{CHAT}/render", messages=HELLO, **fields)
    assert rendered["token_ids"] == direct["prompt_token_ids"]
    assert rendered["token_ids"] == post(tiny, "/tokenize", messages=HELLO)["tokens"]
    unversioned = post(tiny, "/chat/completions/render", messages=HELLO, **fields)
    assert unversioned | {"request_id": rendered["request_id"]} == rendered
    expected = direct["choices"][0]["token_ids"]
    assert post(tiny, GENERATE, **rendered)["choices"][0]["token_ids"] == expected
    chunks = streamed(tiny, GENERATE, **rendered)
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected

    fields = {"prompt": ["a", "b c"], "seed": 2, "logprobs": 1}
    direct = post(tiny, COMPLETIONS, **fields)["choices"]
    for choice, body in zip(direct, post(tiny, "/completions/render", **fields), strict=True):
        entries = post(tiny, GENERATE, **body)["choices"][0]["logprobs"]["content"]
        assert [entry["logprob"] for entry in entries] == choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        ("/completions", {"prompt": "a"}, "text_completion"),
        ("/chat/completions", {"messages": HELLO}, "chat.completion"),
        ("/invocations", {"prompt": "a"}, "text_completion"),
        ("/invocations", {"messages": HELLO}, "chat.completion"),
    ],
)
def test_other_paths_to_the_same_routes(tiny, path, body, kind):
    assert post(tiny, path, **body, max_tokens=1)["object"] == kind


def test_models(server, client, spec):
    listing = server.http.get("/v1/models").json()
    spec.validate(listing, "ListModelsResponse")
    assert [(m["id"], m["max_model_len"]) for m in listing["data"]] == [
        ("smol", 4096),
        ("team/smol", 4096),
    ]
    assert client.models.retrieve("team/smol").id == "team/smol"
    refusal(server.http.get("/v1/models/other"), 404)


def test_operations(tiny):
    for path in ("/health", "/ping", "/ready", "/docs", "/redoc"):
        assert tiny.http.get(path).status_code == 200
    assert tiny.http.post("/ping").status_code == tiny.http.head("/health").status_code == 200
    assert tiny.http.get("/version").json() == {"version": __version__}
    before = tiny.metric("vllm:generation_tokens_total")
    post(tiny, COMPLETIONS, prompt="a", max_tokens=5, ignore_eos=True)
    assert tiny.metric("vllm:generation_tokens_total") == before + 5
    names = {
        family.name for family in text_string_to_metric_families(tiny.http.get("/metrics").text)
    }
    assert "vllm:time_to_first_token_seconds" in names


def test_openapi_describes_the_bodies(tiny):
    document = tiny.http.get("/openapi.json").json()
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    for body, valid in [
        ({"messages": HELLO, "stop": None, "stream_options": {"include_usage": True}}, True),
        ({}, False),
        ({"messages": [{"content": "no role"}]}, False),
        ({"messages": HELLO, "top_k": [1]}, False),
        ({"messages": HELLO, "reasoning_effort": "frantic"}, False),
    ]:
        assert validator.is_valid(body) == valid
        assert tiny.http.post(f"{CHAT}/render", json=body).status_code == (200 if valid else 400)
