"""Adapters chosen by name over HTTP. Their numbers are checked with the engine."""

import json

import pytest

from benchmarks.lora import write_adapter
from tests.support.server import Server, last_words
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, post, refusal

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: str(write_adapter(tiny_model, folder / name, rank, seed, gain=1))
        for seed, (name, rank) in enumerate({"red": 4, "blue": 8, "misfit": 32}.items())
    }


@pytest.fixture(scope="module")
def adapted(tiny_model, adapters):
    modules = (f"red={adapters['red']}", json.dumps({"name": "blue", "path": adapters["blue"]}))
    flags = ("--served-model-name", "base", "--enable-lora", "--lora-modules", *modules)
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Server(tiny_model, *flags, "--kv-cache-memory-bytes", "16M", env=env) as server:
        yield server


def text_from(server, model):
    reply = post(server, CHAT, model=model, messages=HELLO, temperature=0, max_tokens=6)
    assert reply["model"] == model
    return reply["choices"][0]["message"]["content"]


def test_every_api_reaches_the_adapter_that_it_names(adapted, adapters):
    cards = adapted.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"], card["root"]) for card in cards] == [
        ("base", None, "base"),
        ("red", "base", adapters["red"]),
        ("blue", "base", adapters["blue"]),
    ]
    texts = {model: text_from(adapted, model) for model in ("base", "red", "blue")}
    assert len(set(texts.values())) == 3

    ask = {"model": "red", "temperature": 0}
    rendered = post(adapted, f"{CHAT}/render", **ask, messages=HELLO, max_tokens=6)
    ids = post(adapted, "/inference/v1/generate", **rendered)["choices"][0]["token_ids"]
    completion = post(adapted, COMPLETIONS, **ask, prompt=rendered["token_ids"], max_tokens=6)
    response = post(adapted, "/v1/responses", **ask, input="Hello", max_output_tokens=6)
    message = post(adapted, "/v1/messages", **ask, messages=HELLO, max_tokens=6)
    assert {
        post(adapted, "/detokenize", tokens=ids)["prompt"],
        completion["choices"][0]["text"],
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
    } == {texts["red"]}


def test_loading_replacing_and_unloading_while_serving(adapted, adapters):
    def load(name, folder, **rest):
        return adapted.http.post(LOAD, json={"lora_name": name, "lora_path": folder, **rest})

    assert load("new", adapters["red"]).status_code == 200
    assert text_from(adapted, "new") == text_from(adapted, "red")
    assert "load_inplace" in refusal(load("new", adapters["blue"]))["message"]
    assert "taken" in refusal(load("base", adapters["blue"], load_inplace=True))["message"]
    assert (
        "--max-lora-rank" in refusal(load("new", adapters["misfit"], load_inplace=True))["message"]
    )
    assert text_from(adapted, "new") == text_from(adapted, "red")
    assert load("new", adapters["blue"], load_inplace=True).status_code == 200
    assert text_from(adapted, "new") == text_from(adapted, "blue")

    assert adapted.http.post(UNLOAD, json={"lora_name": "new"}).status_code == 200
    refusal(adapted.http.post(UNLOAD, json={"lora_name": "new"}), 404)
    refusal(adapted.http.post(CHAT, json={"model": "new", "messages": HELLO}), 404)


def test_loading_while_serving_is_off_unless_allowed(tiny, adapters):
    error = refusal(
        tiny.http.post(LOAD, json={"lora_name": "a", "lora_path": adapters["red"]}), 404
    )
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in error["message"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--lora-modules", "a={red}"), "needs --enable-lora"),
        (("--enable-lora", "--lora-modules", "{red}"), "NAME=PATH"),
        (("--enable-lora", "--lora-modules", "a={misfit}"), "--max-lora-rank"),
    ],
)
@pytest.mark.wide(sample=1)
def test_an_adapter_that_cannot_be_served_ends_the_start(tiny_model, adapters, flags, expected):
    assert expected in last_words(tiny_model, *(flag.format(**adapters) for flag in flags))
