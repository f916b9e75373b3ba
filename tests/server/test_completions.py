from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.traffic import COMPLETIONS, post, streamed

# The SDK has retired the completions route; lm-eval and most benchmarks have not.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

COUNTING = "One, two, three, four,"


def text_of(chunks, index=0):
    return "".join(c["text"] for chunk in chunks for c in chunk["choices"] if c["index"] == index)


def test_a_completion_whole_and_streamed(server, client, spec):
    request = {"model": "team/smol", "prompt": COUNTING, "temperature": 0, "max_tokens": 4}
    whole = post(server, COMPLETIONS, **request, logprobs=2)
    spec.validate(whole, "CreateCompletionResponse")
    assert whole["model"] == "smol"
    assert whole["choices"][0]["text"] == " five, six,"
    assert whole["choices"][0]["finish_reason"] == "length"
    assert whole["usage"]["total_tokens"] == 8 + 4

    chunks = list(client.completions.create(**request, logprobs=2, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, six,"
    spec.validate(chunks[-1].to_dict(), "CreateCompletionResponse")
    for name, values in whole["choices"][0]["logprobs"].items():
        assert [v for c in chunks for v in getattr(c.choices[0].logprobs, name)] == values


def test_a_stop_string_that_spans_three_tokens(server, bystander):
    request = {"prompt": COUNTING, "temperature": 0, "max_tokens": 6}
    with bystander():
        for extra, text, reason in [
            ({"stop": "ve, si"}, " fi", "ve, si"),
            ({"stop": ["ve, si"], "include_stop_str_in_output": True}, " five, si", "ve, si"),
            ({"stop": "ve, six, never", "max_tokens": 3}, " five, six", None),
        ]:
            [choice] = post(server, COMPLETIONS, **request | extra)["choices"]
            assert (choice["text"], choice["stop_reason"]) == (text, reason)
            assert choice["finish_reason"] == ("stop" if reason else "length")
            assert text_of(streamed(server, COMPLETIONS, **request | extra)) == text


def test_huge_ceilings_and_nulls_ask_for_nothing(server, client, bystander):
    def text(**fields):
        fields = {"max_tokens": 4, "seed": 3} | fields
        reply = client.completions.create(model="smol", prompt=COUNTING, extra_body=fields)
        return reply.choices[0].text

    with bystander():
        assert text(top_k=5_000_000_000) == text(stop=None, n=None, top_p=None) == text()
        assert text(max_tokens=32000, temperature=0, stop=",") == " five"


def test_max_tokens_is_16_unless_given_and_stops_at_the_context(tiny):
    def count(**fields):
        return post(tiny, COMPLETIONS, ignore_eos=True, **fields)["usage"]["completion_tokens"]

    assert count(prompt="a") == 16
    assert count(prompt=[9] * 4070, max_tokens=None) == count(prompt=[9] * 4070, max_tokens=32000)
    assert count(prompt=[9] * 4070, max_tokens=None) == 26
    assert count(prompt=[9] * 5000, max_tokens=2, truncate_prompt_tokens=8) == 2


def test_nine_choices_in_four_places(cramped):
    choices = post(cramped, COMPLETIONS, prompt="a", n=9, seed=1, max_tokens=3)["choices"]
    assert [choice["index"] for choice in choices] == list(range(9))
    assert len({choice["text"] for choice in choices}) > 1


def test_a_batch_gives_each_prompt_what_it_would_get_alone(tiny):
    prompts, request = ["red", "green tea", "blue"], {"n": 2, "seed": 5, "max_tokens": 5}
    alone = [post(tiny, COMPLETIONS, prompt=prompt, **request) for prompt in prompts]
    expected = [choice["text"] for reply in alone for choice in reply["choices"]]
    batch = post(tiny, COMPLETIONS, prompt=prompts, **request)
    assert [(c["index"], c["text"]) for c in batch["choices"]] == list(enumerate(expected))
    for count in ("prompt_tokens", "completion_tokens"):
        assert batch["usage"][count] == sum(reply["usage"][count] for reply in alone)
    chunks = streamed(tiny, COMPLETIONS, prompt=prompts, **request)
    assert [text_of(chunks, index) for index in range(6)] == expected


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_batch_of_ids_as_lm_eval_needs(server, max_tokens):
    texts = [COUNTING + " five", "Snow ☃ falls"]
    prompts = [post(server, "/tokenize", prompt=text)["tokens"] for text in texts]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    reply = post(server, COMPLETIONS, **request, max_tokens=max_tokens)
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    for text, prompt, choice in zip(texts, prompts, reply["choices"], strict=True):
        logprobs = choice["logprobs"]
        assert choice["text"].startswith(text) and (choice["text"] == text) == (max_tokens == 0)
        assert {len(values) for values in logprobs.values()} == {len(prompt) + max_tokens}
        assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
        columns = (logprobs[name][1:] for name in ("tokens", "token_logprobs", "top_logprobs"))
        for token, logprob, top in zip(*columns, strict=True):
            assert top[token] == logprob
        last = len(prompt) - 1
        assert text[logprobs["text_offset"][last] :] == logprobs["tokens"][last]
    five = reply["choices"][0]["logprobs"]
    assert five["token_logprobs"][8] == max(five["top_logprobs"][8].values())
    assert any(name.startswith("bytes:\\x") for name in reply["choices"][1]["logprobs"]["tokens"])
    chunks = streamed(server, COMPLETIONS, **request, max_tokens=max_tokens)
    assert text_of(chunks, 1) == reply["choices"][1]["text"]


def test_token_ids_and_prompt_logprobs(tiny):
    request = {"prompt": [11, 22, 33], "max_tokens": 2, "logprobs": 0, "prompt_logprobs": 1}
    reply = post(tiny, COMPLETIONS, **request, return_token_ids=True, return_tokens_as_token_ids=1)
    [choice] = reply["choices"]
    assert choice["prompt_token_ids"] == [11, 22, 33]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    first, second, third = choice["prompt_logprobs"]
    assert first is None and "22" in second and third["33"]["rank"] >= 1
    assert min(entry["rank"] for entry in third.values()) == 1


def test_the_same_bits_alone_among_15_and_from_the_prefix_cache(server):
    def run(prompt, **fields):
        request = {"max_tokens": 6, "seed": 11, "logprobs": 3, "ignore_eos": True}
        reply = post(server, COMPLETIONS, prompt=prompt, **request, **fields)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompt = list(range(1000, 1040))
    alone, cached = run(prompt, cache_salt="first")
    assert cached == 0
    with ThreadPoolExecutor(16) as pool:
        others = [pool.submit(run, [500 + i] * (1 + i % 5)) for i in range(15)]
        assert run(prompt, cache_salt="second") == (alone, 0)
        assert all(other.result() for other in others)
    assert run(prompt, cache_salt="first") == (alone, 32)
