"""What the engine makes of prompts and parameters, and the outputs that it gives back."""

import asyncio
import json
import time

import numpy as np
import pytest

from selfright.api.async_llm import AsyncLLM
from selfright.frontend.metrics import Histogram
from selfright.frontend.stream import OutputStream
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError, RequestError, UnavailableError
from selfright.sampling_params import RequestOutputKind, SamplingParams
from tests.faults.support import Faults, running_engine, stream_all, tiny_config
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.server import wait_until

CONTEXT = 64


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True, **fields})


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def engine(faults):
    config = tiny_config(
        tokenizer=True, max_model_len=CONTEXT, max_num_seqs=4, scheduling_policy="priority"
    )
    with running_engine(config, faults.environment) as running:
        yield running


def final(engine, prompt, params):
    request = engine.prepare(prompt, params, "id", output_kind=RequestOutputKind.FINAL_ONLY)
    [output] = engine.run([request])
    return output


@pytest.mark.parametrize(
    ("prompt", "fields", "param", "words"),
    [
        ([5, 60000], {}, "prompt", "0 to 49151"),
        ([-1], {}, "prompt", "0 to 49151"),
        ([2**70], {}, "prompt", "0 to 49151"),
        ("hi", {"logit_bias": {60000: 1}}, "logit_bias", "0 to 49151"),
        ("hi", {"stop_token_ids": [-1]}, "stop_token_ids", "0 to 49151"),
        ("hi", {"allowed_token_ids": [60000]}, "allowed_token_ids", "0 to 49151"),
        ("hi", {"logprobs": 21}, "logprobs", "--max-logprobs"),
        ("", {}, "prompt", "empty"),
        ([], {}, "prompt", "empty"),
        ({"prompt_token_ids": []}, {}, "prompt", "empty"),
        ([1.5], {}, "prompt", "integer token ids"),
        ([True], {}, "prompt", "integer token ids"),
        (b"bytes", {}, "prompt", "integer token ids"),
        ({}, {}, "prompt", "prompt_token_ids"),
        ({"prompt": 5}, {}, "prompt", "a string"),
        ({"prompt": "hi", "embeds": [1]}, {}, "prompt", "embeds"),
        ({"prompt": "hi", "cache_salt": 5}, {}, "cache_salt", "string"),
        ({"prompt": "hi", "multi_modal_data": {"audio": 1}}, {}, "multi_modal_data", "audio"),
        ({"prompt": "hi", "multi_modal_data": {"image": b"x"}}, {}, "image", "no images"),
        ([5] * 70, {}, "prompt", "64 tokens, but the prompt has 70"),
        ([5] * CONTEXT, {}, "prompt", "64 tokens, but the prompt has 64"),
    ],
)
def test_a_bad_request_is_refused_naming_its_field(engine, prompt, fields, param, words):
    with pytest.raises(RequestError, match=words) as raised:
        engine.prepare(prompt, SamplingParams(**fields), "id")
    assert raised.value.param == param


def test_a_huge_prompt_is_refused_or_cut_without_being_read(engine):
    text = "many words " * 2_000_000
    began = time.thread_time()
    with pytest.raises(RequestError) as raised:
        engine.prepare(text, SamplingParams(), "id")
    cut = engine.prepare(text, SamplingParams(truncate_prompt_tokens=5), "id")
    assert time.thread_time() - began < 1
    assert raised.value.code == "context_length_exceeded"
    assert cut.prompt_token_ids == engine.tokenizer.encode(text[-110:])[-5:]


def test_max_tokens_is_a_ceiling_and_truncation_leaves_room_for_output(engine):
    for max_tokens in (None, 32000):
        [choice] = final(engine, np.arange(10, 60), greedy(max_tokens=max_tokens)).outputs
        assert (len(choice.token_ids), choice.finish_reason) == (CONTEXT - 50, "length")
    output = final(engine, list(range(100)), greedy(truncate_prompt_tokens=-1, max_tokens=5))
    assert output.prompt_token_ids == list(range(41, 100))
    assert len(output.outputs[0].token_ids) == 5


def test_the_three_kinds_of_output_agree(engine):
    params = greedy(temperature=1, seed=-5, n=3, logprobs=2, prompt_logprobs=1)
    whole = final(engine, "Hello there, you", params)
    deltas = stream_all(engine, [("Hello there, you", params)])
    *earlier, last = engine.run([engine.prepare("Hello there, you", params, "id")])
    assert last.outputs == whole.outputs
    assert all(last.outputs[0].text.startswith(output.outputs[0].text) for output in earlier)
    assert len({tuple(choice.token_ids) for choice in whole.outputs}) == 3
    for choice in whole.outputs:
        reply = deltas[0, choice.index]
        assert (reply.text, reply.logprobs) == (choice.text, choice.logprobs)
        assert choice.text == engine.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        chosen = [ranks[t] for t, ranks in zip(choice.token_ids, choice.logprobs, strict=True)]
        assert choice.cumulative_logprob == pytest.approx(sum(one.logprob for one in chosen))
        assert [one.decoded_token for one in chosen] == [
            engine.tokenizer.decode([token]) for token in choice.token_ids
        ]
    assert deltas[0, 0].prompt_logprobs == whole.prompt_logprobs
    assert [ranks and next(iter(ranks)) for ranks in whole.prompt_logprobs] == [
        None,
        *whole.prompt_token_ids[1:],
    ]
    times = whole.metrics
    assert 0 < times.queued_ts <= times.scheduled_ts < times.first_token_ts < times.last_token_ts


def test_stops_end_the_text_and_are_reported(engine):
    [plain] = final(engine, "Go", greedy()).outputs
    pieces = [engine.tokenizer.decode([token]) for token in plain.token_ids]
    stop, before = pieces[4][-1] + pieces[5] + pieces[6][0], "".join(pieces[:5])[:-1]
    [cut] = final(engine, "Go", greedy(stop=stop)).outputs
    assert (cut.text, cut.token_ids, cut.stop_reason) == (before, plain.token_ids[:7], stop)
    [kept] = final(engine, "Go", greedy(stop=stop, include_stop_str_in_output=True)).outputs
    assert kept.text == before + stop
    [partial] = final(engine, "Go", greedy(stop=stop, max_tokens=6)).outputs
    assert (partial.text, partial.finish_reason) == ("".join(pieces[:6]), "length")
    [by_id] = final(engine, "Go", greedy(stop_token_ids=[plain.token_ids[3]])).outputs
    assert (by_id.text, by_id.stop_reason) == ("".join(pieces[:3]), plain.token_ids[3])
    [ended] = final(engine, "Go", greedy(ignore_eos=False, logit_bias={2: 100})).outputs
    assert (ended.token_ids, ended.text, ended.stop_reason) == ([2], "", None)


def test_a_bad_word_is_banned_with_or_without_a_space(engine):
    spellings = [engine.tokenizer.encode(word)[0] for word in ("the", " the")]
    eager = {"logit_bias": dict.fromkeys(spellings, 100)}
    assert set(final(engine, "Go", greedy(**eager)).outputs[0].token_ids) <= set(spellings)
    banned = final(engine, "Go", greedy(bad_words=["the"], **eager)).outputs[0]
    assert not set(banned.token_ids) & set(spellings)


def test_only_the_same_salt_shares_a_prefix(engine):
    def cached(salt):
        prompt = {"prompt_token_ids": list(range(200, 240)), "cache_salt": salt}
        return final(engine, prompt, greedy(max_tokens=1)).num_cached_tokens

    assert [cached(salt) for salt in ("a", "a", "\ud800", None)] == [0, 32, 0, 0]
    engine.reset_prefix_cache()
    assert cached("a") == 0


def test_an_urgent_request_passes_more_than_the_worker_holds(engine, faults):
    crowd = engine.prepare([5], greedy(n=100, temperature=1, max_tokens=3), "crowd", priority=5)
    urgent = engine.prepare([6], greedy(max_tokens=1), "urgent", priority=1)

    async def scenario():
        faults.set(hold_at=0)
        crowd_stream = OutputStream(engine, [crowd])
        faults.wait_held()
        urgent_stream = OutputStream(engine, [urgent])
        wait_until(lambda: engine.metrics.totals()["vllm:num_requests_waiting"] == 101)
        faults.set()
        assert (await anext(urgent_stream))[1].finished
        return [output async for _, output in crowd_stream][-1]

    last = asyncio.run(scenario())
    assert [len(choice.token_ids) for choice in last.outputs] == [3] * 100
    assert sum(c.last_token_at < urgent.timings.last_token_ts for c in crowd.choices) < 16


def test_the_queue_limit_aborts_and_dropped_streams(engine, faults):
    def start(name, **fields):
        return OutputStream(engine, [engine.prepare([5], greedy(**fields), name)], queue_limit=3)

    async def scenario(llm):
        faults.set(hold_at=0)
        large = start("large", n=50)  # it was idle
        with pytest.raises(UnavailableError, match=r"limit is 3 \(--max-num-queued-reqs"):
            start("refused", n=4)
        start("small")
        await llm.abort("large")
        assert {choice.finish_reason for choice in (await anext(large))[1].outputs} == {"abort"}

        streams = [start("same") for _ in range(7)]
        with pytest.raises(UnavailableError):
            start("eighth")
        kept = streams.pop()
        del streams
        wait_until(lambda: engine.live_requests == 1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(kept), 0.05)
        faults.set()
        return [output async for _, output in kept][-1]

    assert asyncio.run(scenario(AsyncLLM(engine))).outputs == final(engine, [5], greedy()).outputs


def test_metrics_count_what_happened(engine):
    def histograms():
        return {m.name: m for m in engine.metrics.snapshot() if isinstance(m, Histogram)}

    before, counted = engine.metrics.totals(), histograms()
    final(engine, [5, 6, 7], greedy(max_tokens=5))
    change = {name: value - before[name] for name, value in engine.metrics.totals().items()}
    assert change["vllm:prompt_tokens"] == change["vllm:prefix_cache_queries"] == 3
    assert change["vllm:generation_tokens"] == 5
    assert change["vllm:request_success"] == 1
    assert len(counted) == 16
    for name, histogram in histograms().items():
        assert histogram.count > counted[name].count, name
        assert histogram.buckets["+Inf"] == histogram.count
    lengths = "vllm:request_generation_tokens"
    assert histograms()[lengths].sum == counted[lengths].sum + 5
    assert b'vllm:cache_config_info{block_size="16"' in engine.metrics.render()


def test_every_end_token_and_default_of_the_generation_config_applies(tmp_path):
    folder = edited_copy(random_checkpoint("llama"), tmp_path / "model")
    settings = {"eos_token_id": [7, 9], "temperature": 0.6, "top_k": None, "max_new_tokens": 99}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    config = EngineConfig(
        model=str(folder),
        skip_tokenizer_init=True,
        override_generation_config={"top_p": 0.5, "max_new_tokens": 6},
    )
    with running_engine(config, {}) as engine:
        assert engine.default_sampling == {"temperature": 0.6, "top_p": 0.5, "max_tokens": 6}
        for token in (7, 9):
            eager = {"logit_bias": {token: 100}}
            stopped = final(engine, [5], greedy(ignore_eos=False, **eager)).outputs[0]
            assert (stopped.token_ids, stopped.finish_reason) == ([token], "stop")
            assert final(engine, [5], greedy(**eager)).outputs[0].token_ids == [token] * 6
        for prompt, fields in (("text", {}), ([5], {"stop": "."}), ([5], {"bad_words": ["a"]})):
            with pytest.raises(RequestError, match="--skip-tokenizer-init"):
                engine.prepare(prompt, greedy(**fields), "id")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"override_generation_config": {"top_p": 7}}, "top_p must be"),
        ({"generation_config": "/no/such/folder"}, "--generation-config takes"),
    ],
)
def test_a_bad_generation_config_is_refused(options, words):
    with pytest.raises(ConfigError, match=words), running_engine(tiny_config(**options), {}):
        pass
