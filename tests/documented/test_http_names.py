"""The routes, fields, metrics and plug-in points that the docs have shown. Clients rely on them."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.lora import write_adapter
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.server import Server
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, post, streamed

PAGES = """
    / /health /ping /ready /metrics /load /version /openapi.json /docs /redoc /tokenizer_info
    /v1/models /models /v1/models/harbour
"""
SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.01,
    "seed": 3,
    "n": 1,
    "presence_penalty": 0.25,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.5,
    "max_tokens": 2,
    "min_tokens": 1,
    "ignore_eos": True,
    "stop": ["\n\n"],
    "stop_token_ids": [7],
    "include_stop_str_in_output": True,
    "logit_bias": {"500": 1},
    "allowed_token_ids": [500, 501],
    "bad_words": ["reef"],
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "detokenize": True,
    "add_special_tokens": False,
    "truncate_prompt_tokens": -1,
    "prompt_logprobs": 1,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "cache_salt": "salt",
    "priority": 0,
    "request_id": "mine",
}
USAGE = "usage.prompt_tokens usage.completion_tokens usage.prompt_tokens_details.cached_tokens "
CHOICE = "choices.finish_reason choices.stop_reason choices.token_ids "
# A body for each route, and fields of its reply. A field of a list is that of its first item.
GENERATING = {
    "/v1/completions /completions": (
        {"prompt": "A port", "echo": True, "logprobs": 1, **SAMPLING},
        USAGE + CHOICE + "choices.text choices.logprobs.token_logprobs choices.prompt_logprobs",
    ),
    "/v1/chat/completions /chat/completions /invocations": (
        {"messages": HELLO, "logprobs": True, "top_logprobs": 1, "max_completion_tokens": 2}
        | {"include_reasoning": True, "add_generation_prompt": True, **SAMPLING},
        USAGE + CHOICE + "usage.completion_tokens_details.reasoning_tokens choices.message.content "
        "choices.logprobs.content.top_logprobs.logprob prompt_logprobs prompt_token_ids",
    ),
    "/v1/completions/render": ({"prompt": "A port"}, "token_ids sampling_params"),
    "/v1/chat/completions/render": ({"messages": HELLO}, "token_ids sampling_params"),
    "/inference/v1/generate": (
        {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2}},
        "choices.token_ids",
    ),
    "/tokenize": ({"prompt": "A port"}, "tokens count"),
    "/detokenize": ({"tokens": [500]}, "prompt"),
    "/v1/responses": (
        {"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 2, "store": False},
        "id status output.type usage.input_tokens",
    ),
    "/v1/messages": (
        {"messages": HELLO, "system": "Be brief.", "max_tokens": 2, "stop_sequences": ["\n\n"]},
        "content.text stop_reason usage.input_tokens usage.cache_read_input_tokens",
    ),
    "/v1/messages/count_tokens": ({"messages": HELLO}, "input_tokens"),
    "/is_scaling_elastic_ep": ({}, "is_scaling_elastic_ep"),
    "/scale_elastic_ep": ({"new_data_parallel_size": 1, "drain_timeout": 5}, "message"),
}
POOLING = {
    "/v1/embeddings /embeddings": (
        {"input": "A port", "truncate_prompt_tokens": -1, "use_activation": False}
        | {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"},
        "data.embedding",
    ),
    "/pooling": ({"input": "A port", "task": "token_embed", "normalize": False}, "data.data"),
    "/score": ({"queries": "Which?", "documents": ["A port"]}, "data.score"),
    "/v1/score": ({"text_1": "Which?", "text_2": ["A port"]}, "data.score"),
    "/rerank /v1/rerank /v2/rerank": (
        {"query": "Which?", "documents": ["A port"], "top_n": 1, "return_documents": True},
        "results.index results.relevance_score results.document",
    ),
}
METRICS = {
    ("vllm", "gauge"): "num_requests_running num_requests_waiting kv_cache_usage_perc "
    "gpu_cache_usage_perc cache_config_info lora_requests_info",
    ("vllm", "counter"): "prompt_tokens generation_tokens request_success num_preemptions "
    "prefix_cache_queries prefix_cache_hits spec_decode_num_drafts spec_decode_num_draft_tokens "
    "spec_decode_num_accepted_tokens",
    ("vllm", "histogram"): "time_to_first_token_seconds inter_token_latency_seconds "
    "e2e_request_latency_seconds request_time_per_output_token_seconds request_queue_time_seconds "
    "request_prefill_time_seconds request_decode_time_seconds request_prompt_tokens "
    "request_generation_tokens",
    ("selfright", "counter"): "worker_restarts resumed_streams blamed_requests step_seconds "
    "kernel_seconds",
}
SMALL = ("--kv-cache-memory-bytes", "16M")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A folder in which `plugins.py` is installed, with its family as an entry point."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copy(Path(__file__).with_name("plugins.py"), folder / "harbour.py")
    (record := folder / "harbour-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: harbour\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[selfright.models]\nHarbourForCausalLM = harbour:Harbour\n"
    )
    return folder


@pytest.fixture(scope="module")
def server(package):
    def rename(config):
        config.update(architectures=["HarbourForCausalLM"], horizon=32, reach=777)

    model = edited_copy(random_checkpoint("llama", tokenizer=True), package / "model", rename)
    write_adapter(model, package / "adapter", 4, 0)
    flags = [
        *("--served-model-name", "harbour", "--enable-lora", "--enable-tokenizer-info-endpoint"),
        *("--tool-parser-plugin", "harbour", "--tool-call-parser", "at_sign"),
        *("--reasoning-parser-plugin", "harbour", "--reasoning-parser", "brackets"),
    ]
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")])),
        "HARBOUR_CALLS": str(package / "calls"),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    }
    with Server(model, *flags, *SMALL, env=env) as running:
        yield running


def assert_has(reply, fields):
    for field in fields.split():
        value = reply
        for key in field.split("."):
            value = value[0] if isinstance(value, list) else value
            assert key in value, f"{field} is not in {reply}"
            value = value[key]


def assert_routes_answer(server, routes):
    for paths, (body, fields) in routes.items():
        for path in paths.split():
            assert_has(post(server, path, **body), fields)
    assert not re.search("WARNING|no effect", server.log)  # as there would be for an unknown field


def test_pages(server):
    assert [path for path in PAGES.split() if server.http.get(path).status_code != 200] == []


def test_routes_that_generate(server):
    assert_routes_answer(server, GENERATING)


def test_routes_that_embed():
    with Server("sentence-transformers/all-MiniLM-L6-v2", *SMALL) as server:
        assert_routes_answer(server, POOLING)


def test_the_route_that_classifies():
    routes = {"/classify": ({"input": "A port"}, "data.label data.probs data.num_classes")}
    with Server("cross-encoder/ms-marco-MiniLM-L6-v2", *SMALL) as server:
        assert_routes_answer(server, routes)


def test_a_stream_and_an_error(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "A", "max_tokens": 2, "request_id": "mine", "stream_options": options}
    chunks = streamed(server, COMPLETIONS, **body)
    assert all(chunk["id"] == "cmpl-mine" and chunk["usage"] for chunk in chunks)
    assert chunks[-1]["choices"] == []
    refused = server.http.post(COMPLETIONS, json={"prompt": [5] * 800}).json()
    assert_has(refused, "error.message error.type error.param")
    assert refused["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "field",
    [
        {"guided_choice": ["1"]},
        {"guided_regex": "1"},
        {"guided_grammar": 'root ::= "1"'},
        {"guided_json": {"const": 1}},
        {"structured_outputs": {"choice": ["1"]}},
    ],
)
def test_constraints(server, field):
    assert post(server, COMPLETIONS, prompt="A", **field)["choices"][0]["text"] == "1"


def test_stored_responses(server):
    first = post(server, "/v1/responses", input="Hello", max_output_tokens=1)
    more = {"input": "More", "previous_response_id": first["id"], "background": True}
    path = "/v1/responses/" + post(server, "/v1/responses", **more, ignore_eos=True)["id"]
    assert server.http.get(path).json()["previous_response_id"] == first["id"]
    assert server.http.post(f"{path}/cancel").status_code in (200, 400)  # it may have ended
    assert server.http.delete(path).status_code == 200


def test_adapters(server, package):
    adapter = {"lora_name": "sql", "lora_path": str(package / "adapter"), "load_inplace": True}
    assert server.http.post("/v1/load_lora_adapter", json=adapter).status_code == 200
    listed = server.http.get("/v1/models").json()["data"][1]
    assert (listed["id"], listed["parent"]) == ("sql", "harbour")
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}).status_code == 200


def test_metrics(server):
    post(server, COMPLETIONS, prompt="A", max_tokens=1)
    text = server.http.get("/metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    for (prefix, kind), names in METRICS.items():
        for name in names.split():
            family = families[f"{prefix}:{name}"]
            assert family.type == kind
            assert {"model_name", "engine"} <= set(family.samples[0].labels)
    assert re.search(r'^vllm:request_success_total{.*finished_reason="length"', text, re.MULTILINE)


def test_a_familys_methods_are_called(server, package):
    methods = "window attention_spec rope_of mixer mlp norm layer embed finish"
    assert set((package / "calls").read_text().split()) == set(methods.split())
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 777


def test_parser_plugins(server):
    forced = {"choice": ["[THINK]Hm.[/THINK]Yes."]}
    message = post(server, CHAT, messages=HELLO, structured_outputs=forced)["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "Hm."
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "ping", "parameters": schema, "strict": True}}
    tools = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    reply = post(server, CHAT, messages=HELLO, **tools, reasoning_effort="none", seed=1)
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "ping"
    assert json.loads(call["function"]["arguments"]) == {"a": 1}
