"""Replies as vLLM's clients read them, and the fields that shape a whole reply."""

import json

import anthropic
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.support.checkpoints import edited_copy
from tests.support.server import Server
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, capped, post, refusal, streamed

SEVEN, START = 39, 1
SEVENS = {"allowed_token_ids": [SEVEN]}
OTHER = [{"role": "user", "content": "Goodbye for now"}]


@pytest.fixture
def claude(obliging):
    with anthropic.Anthropic(base_url=obliging.url, api_key="unused", max_retries=0) as client:
        yield client


def test_what_was_not_asked_for_is_null_and_not_missing(obliging):
    with obliging.openai() as client:
        chat = client.chat.completions.create(model="", messages=HELLO, max_tokens=1)
        text = client.completions.create(model="", prompt="A", max_tokens=1)
    message, choices = chat.choices[0].message, (chat.choices[0], text.choices[0])
    assert [chat.prompt_logprobs, chat.prompt_token_ids, chat.prompt_text, message.reasoning] == [
        None
    ] * 4
    assert text.choices[0].prompt_logprobs is text.choices[0].prompt_token_ids is None
    assert all(r.kv_transfer_params is r.metrics is None for r in (chat, text))
    assert all(c.token_ids is c.stop_reason is c.routed_experts is None for c in choices)


def test_errors_have_vllms_types(obliging):
    errors = [
        refusal(obliging.http.post(COMPLETIONS, json={"prompt": "A", "top_p": 2})),
        refusal(obliging.http.post(COMPLETIONS, json={"prompt": "A", "model": "other"}), 404),
        refusal(obliging.http.get(COMPLETIONS), 405),
    ]
    assert [(error["type"], error["code"]) for error in errors] == [
        ("BadRequestError", None),
        ("NotFoundError", "model_not_found"),
        ("Method Not Allowed", None),
    ]


@pytest.mark.parametrize("constraint", [None, {"regex": "7+"}])
def test_a_thinking_budget_leaves_room_for_the_answer(obliging, shared_data, constraint):
    template = (shared_data / "templates" / "Qwen3.5-4B.jinja").read_text()
    body = {"messages": HELLO, "chat_template": template, "enable_thinking": True, "max_tokens": 32}
    body |= {"logit_bias": {SEVEN: 100}, "structured_outputs": constraint}
    assert post(obliging, CHAT, **body)["choices"][0]["message"]["reasoning"] == "7" * 32
    message = post(obliging, CHAT, **body, thinking_token_budget=8)["choices"][0]["message"]
    # The template's own line break is the thought's first token, and its end takes three.
    assert (message["reasoning"], message["content"]) == ("7" * 7, "7" * 22)
    deltas = [
        c["choices"][0]["delta"] for c in streamed(obliging, CHAT, **body, thinking_token_budget=8)
    ]
    for name in ("reasoning", "content"):
        assert "".join(delta.get(name, "") for delta in deltas) == message[name]


def test_a_stop_string_that_is_a_special_token(obliging):
    body = {
        "messages": HELLO,
        "stop": ["<|im_start|>"],
        "logit_bias": {START: 100},
        "max_tokens": 9,
    }
    whole, last = post(obliging, CHAT, **body), streamed(obliging, CHAT, **body)[-1]
    assert (
        whole["usage"]["completion_tokens"] == 1 and whole["choices"][0]["message"]["content"] == ""
    )
    for choice in (whole["choices"][0], last["choices"][0]):
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "<|im_start|>")


def test_truncation_from_the_right(obliging):
    cut = {"truncate_prompt_tokens": 4, "truncation_side": "right", "return_token_ids": True}
    reply = post(obliging, COMPLETIONS, prompt=list(range(8)), max_tokens=1, **cut)
    assert reply["choices"][0]["prompt_token_ids"] == [0, 1, 2, 3]


def test_beams_are_the_likeliest_sequences_best_first(obliging):
    ids, prompt = [500, 501, 502], [5, 6]
    every = [[*prompt, a, b] for a in ids for b in ids]
    scored = post(obliging, COMPLETIONS, prompt=every, echo=True, logprobs=0, max_tokens=0)
    totals = [sum(choice["logprobs"]["token_logprobs"][2:]) for choice in scored["choices"]]
    best = [tokens[2:] for _, tokens in sorted(zip(totals, every, strict=True), reverse=True)[:3]]
    body = {"prompt": [prompt] * 2, "n": 3, "max_tokens": 2, "allowed_token_ids": ids}
    body |= {"use_beam_search": True, "return_token_ids": True, "logprobs": 0}
    reply = post(obliging, COMPLETIONS, **body)
    assert [choice["token_ids"] for choice in reply["choices"]] == best * 2
    assert sum(reply["choices"][0]["logprobs"]["token_logprobs"]) == max(totals)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 12)
    texts = [chunk["choices"][0]["text"] for chunk in streamed(obliging, COMPLETIONS, **body)]
    assert texts == [choice["text"] for choice in reply["choices"]] and all(texts)


@pytest.mark.parametrize("unfit", [{"stop": "a"}, {"prompt_logprobs": 0}, {"n": 11}])
def test_what_beams_cannot_do_is_refused(obliging, unfit):
    body = {"messages": HELLO, "use_beam_search": True} | unfit
    assert refusal(obliging.http.post(CHAT, json=body))["param"] == next(iter(unfit))


def test_a_batch_answers_each_conversation_as_it_would_alone(obliging):
    options = {"max_tokens": 4, "seed": 1, "logprobs": True}
    alone = [post(obliging, CHAT, messages=each, **options) for each in (HELLO, OTHER)]
    batch = post(obliging, f"{CHAT}/batch", messages=[HELLO, OTHER], **options)
    assert batch["choices"] == [each["choices"][0] | {"index": i} for i, each in enumerate(alone)]
    assert batch["usage"]["total_tokens"] == sum(each["usage"]["total_tokens"] for each in alone)
    refusal(obliging.http.post(f"{CHAT}/batch", json={"messages": [HELLO, []]}))


def test_resetting_the_prefix_cache(obliging, tiny):
    def cached():
        reply = post(obliging, COMPLETIONS, prompt=[9] * 40, max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() and post(obliging, "/reset_prefix_cache") == {"success": True}
    assert not cached()
    assert "VLLM_SERVER_DEV_MODE" in refusal(tiny.http.post("/reset_prefix_cache"), 404)["message"]


def test_an_echo_past_the_reply_limit_is_refused_before_it_is_built(tiny):
    messages = [*HELLO, {"role": "assistant", "content": "word " * 200_000}]
    body = {
        "messages": messages,
        "echo": True,
        "truncate_prompt_tokens": 8,
        "n": 400,
        "max_tokens": 1,
    }
    with capped(tiny, cpu_seconds=3, mebibytes=100):
        assert "--max-reply-bytes" in refusal(tiny.http.post(CHAT, json=body))["message"]


def test_a_chats_logprobs_count_towards_the_reply_limit(cramped):
    body = {"messages": HELLO, "n": 30, "max_tokens": 40, "logprobs": True, "top_logprobs": 20}
    assert "--max-reply-bytes" in refusal(cramped.http.post(CHAT, json=body))["message"]


def test_stream_options_need_a_stream(obliging):
    body = {"prompt": "A", "max_tokens": 1, "stream_options": {"include_usage": True}}
    assert refusal(obliging.http.post(COMPLETIONS, json=body))["param"] == "stream_options"
    assert post(obliging, COMPLETIONS, **body | {"stream_options": {}})["choices"]


def test_anthropics_max_tokens_0_fills_the_cache(claude):
    asked = {"model": "", "messages": [{"role": "user", "content": "Warm me up. " * 20}]}
    warming = claude.messages.create(max_tokens=0, **asked)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == (
        [],
        "max_tokens",
        0,
    )
    with claude.messages.stream(max_tokens=0, **asked) as stream:
        again = stream.get_final_message()
    assert again.content == [] and again.usage.cache_read_input_tokens > 64


def test_anthropics_stop_reason_tells_a_full_context_from_max_tokens(claude):
    asked = {
        "model": "",
        "messages": [{"role": "user", "content": "7" * 471}],
        "extra_body": SEVENS,
    }
    full = claude.messages.create(max_tokens=1000, **asked)
    assert full.stop_reason == "model_context_window_exceeded"
    just_enough = claude.messages.create(max_tokens=full.usage.output_tokens, **asked)
    assert just_enough.stop_reason == "max_tokens"


def test_anthropics_list_of_models(claude, obliging):
    [model] = claude.models.list()
    checked = anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (checked.id, checked.max_input_tokens) == (obliging.model, 512)


def test_request_ids_in_headers(obliging, tiny):
    body = {"prompt": "A", "max_tokens": 1, "stream": True}
    response = obliging.http.post(COMPLETIONS, json=body, headers={"x-request-id": "mine"})
    assert response.headers["x-request-id"] == "mine" and '"cmpl-mine"' in response.text
    for server in (obliging, tiny):
        assert len(server.http.get("/health").headers["x-request-id"]) == 32


def test_a_prompt_as_ids_needs_its_flag_and_efforts_are_mapped(obliging, tiny):
    body = {"messages": HELLO, "max_tokens": 1, "kv_transfer_params": {"prompt_token_ids": [5]}}
    assert "--enable-prompt-token-ids" in refusal(tiny.http.post(CHAT, json=body))["message"]
    body = {
        "messages": HELLO,
        "max_tokens": 1,
        "reasoning_effort": "max",
        "return_prompt_text": True,
    }
    template = "{{ messages[0].content }} {{ reasoning_effort }}"
    assert post(obliging, CHAT, **body, chat_template=template)["prompt_text"] == "Hello low"


def test_flags_that_add_to_every_reply_and_vllms_metrics(tiny_model):
    flags = [
        *("--enable-force-include-usage", "--enable-per-request-metrics"),
        *("--return-tokens-as-token-ids", "--exclude-tools-when-tool-choice-none"),
        *("--kv-cache-memory-bytes", "16M", "--speculative-config", "off"),
    ]
    body = {"messages": HELLO, "max_tokens": 3, "logprobs": True, **SEVENS}
    with Server(tiny_model, *flags) as server:
        role, *chunks, last = streamed(server, CHAT, **body)
        prompt = last["usage"]["prompt_tokens"]
        expected = {
            "iteration_tokens_total_sum": prompt + 3,
            "iteration_tokens_total_count": 3,
            "request_prefill_kv_computed_tokens_sum": prompt,
            "request_params_max_tokens_sum": 3,
            "request_max_num_generation_tokens_sum": 3,
            "request_params_n_sum": 1,
            "request_inference_time_seconds_count": 1,
            "request_num_preemptions_sum": 0,
            "num_requests_waiting_by_reason": 0,
            "admission_rejections_total": 0,
        }
        assert {name: server.metric(f"vllm:{name}") for name in expected} == expected
        tools = {
            "tools": [{"type": "function", "function": {"name": "ping"}}],
            "tool_choice": "none",
        }
        whole = post(server, CHAT, **body, **tools)
        cached = whole["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert server.metric("vllm:prompt_tokens_cached_total") == cached > 0
    assert role["usage"]["completion_tokens"] == 0 and chunks[-1]["usage"]["completion_tokens"] == 3
    assert f"token_id:{SEVEN}" in json.dumps(chunks) and whole["usage"]["prompt_tokens"] == prompt
    assert (
        last["metrics"]["time_to_first_content_token_ms"]
        >= last["metrics"]["time_to_first_token_ms"]
        > 0
    )
    assert whole["metrics"]["mean_itl_ms"] == whole["metrics"]["generation_time_ms"] / 2


def test_an_echo_with_ids_gives_the_prompt_as_ids_alone(tiny):
    request = {"prompt": "The sea is", "logprobs": 0, "max_tokens": 2, "seed": 1}
    [plain] = post(tiny, COMPLETIONS, **request)["choices"]
    [choice] = post(tiny, COMPLETIONS, **request, echo=True, return_token_ids=True)["choices"]
    assert (choice["text"], choice["logprobs"]) == (plain["text"], plain["logprobs"])
    assert len(choice["prompt_token_ids"]) == 3


def test_usage_counts_the_tokens_that_a_prompt_adds_to_the_cache(tiny):
    details = [
        post(tiny, COMPLETIONS, prompt=[77] * length, max_tokens=1)["usage"][
            "prompt_tokens_details"
        ]
        for length in (40, 50)
    ]
    assert [(d["cached_tokens"], d["created_cache_tokens"]) for d in details] == [(0, 32), (32, 16)]


def test_a_start_token_outlasts_truncation_and_is_not_echoed(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = ("<|endoftext|>", 0)
    tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[start])
    tokenizer.save(str(folder / "tokenizer.json"))
    request = {"prompt": "The sea is calm", "echo": True, "logprobs": 0, "max_tokens": 0}
    with Server(folder, "--kv-cache-memory-bytes", "64M") as server:
        for keep, side, tokens in [
            (None, None, ["", "The", " sea", " is", " calm"]),
            (3, None, ["", " is", " calm"]),
            (3, "left", [" sea", " is", " calm"]),
            (3, "right", ["", "The", " sea"]),
        ]:
            cut = {"truncate_prompt_tokens": keep, "truncation_side": side}
            [choice] = post(server, COMPLETIONS, **request, **cut)["choices"]
            assert (choice["text"], choice["logprobs"]["tokens"]) == ("".join(tokens), tokens)
            assert choice["logprobs"]["text_offset"][-1] == len("".join(tokens[:-1]))


def test_a_response_can_list_its_raw_messages(obliging):
    said = {"structured_outputs": {"choice": ["<think>Hm.</think>Café 🦞"]}, "seed": 1}
    chat = post(
        obliging, CHAT, messages=HELLO, return_token_ids=True, return_prompt_text=True, **said
    )
    asked = {"input": HELLO, "enable_response_messages": True, **said}
    whole = post(obliging, "/v1/responses", **asked)
    kind = {"type": "raw_message_tokens"}
    prompt = {"message": chat["prompt_text"], "tokens": chat["prompt_token_ids"]}
    output = {"message": "<think>Hm.</think>Café 🦞", "tokens": chat["choices"][0]["token_ids"]}
    events = obliging.http.post("/v1/responses", json=asked | {"stream": True}).text
    last = json.loads(events.rpartition("data: ")[2])["response"]
    for found in (whole, last, obliging.http.get(f"/v1/responses/{whole['id']}").json()):
        assert (found["input_messages"], found["output_messages"]) == (
            [kind | prompt],
            [kind | output],
        )
    hidden = post(obliging, "/v1/responses", include_reasoning=False, **asked)
    assert "Hm" not in hidden["output_messages"][0]["message"]
