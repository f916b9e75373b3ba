"""Random arrivals, aborts and memory pressure: right tokens, no leak, and nobody starves."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from selfright.protocol.config import SpeculativeConfig
from selfright.protocol.messages import Adapter, Sibling
from selfright.worker.scheduling import adapters, turns
from tests.support.step_loop import Client, sequence
from tests.support.wide import fewer
from tests.worker.fake_model import POISON, expected, fake_loop, open_fake_adapter

LOOPS = [(None, False), ("suffix", False), ("draft_model", False), (None, True), ("ngram", True)]
WINDOWS = [(None,), (None, 6, 6), (None,), (5,), (None, 2, 9)]


def random_spec(rng, id, context, stems):
    length = rng.randint(1, min(context, 40))
    prompt = (rng.choice(stems)[: rng.randint(0, 80)] + rng.choices(range(9), k=40))[:length]
    if rng.random() < 0.05:
        prompt[rng.randrange(length)] = POISON
    spec = sequence(
        id,
        prompt,
        max_tokens=rng.randint(1, min(context - length + 1, 30)),
        temperature=rng.choice([0.0, 1.0]),
        logprobs=0,
        prompt_logprobs=rng.choice([None, None, None, 0]),
        stop_token_ids=rng.choice([(), (8,)]),
    )
    spec.priority = rng.randint(0, 2)
    spec.background = id % 3 == 2
    spec.tenant, spec.submission = rng.choice([("", 0), ("", 1), ("a", 0), ("b", 2)])
    spec.cache_salt = rng.choice([None, None, None, "salt"])
    spec.adapter = rng.choice([None] * 4 + [Adapter("same name", path, "") for path in "123"])
    spec.alone_until = rng.choice([0] * 7 + [3])
    spec.siblings = [Sibling(id + choice, choice) for choice in range(1, rng.choice([1] * 7 + [5]))]
    return spec


def play(seed, hybrid, method, overlap):
    rng = random.Random(seed)
    pages = rng.choice([2, 6, 12, 20, 100])
    loop, model = fake_loop(
        pages,
        states=rng.choice([1, 2, 3, 8, 50]) if hybrid else 0,
        max_num_seqs=rng.choice([1, 3, 16]),
        max_num_batched_tokens=rng.choice([1, 3, 16, 200]),
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        enable_prefix_caching=rng.random() < 0.8,
        enable_lora=True,
        max_loras=rng.choice([1, 2, 8]),
        overlap=overlap,
        windows=WINDOWS[seed % len(WINDOWS)],
        speculative=method and SpeculativeConfig(method=method, model="fake"),
    )
    if rng.random() < 0.5:  # so slow that the clock, not the row limit, cuts the chunks
        model.cost = lambda rows, pairs: (0.02 + 0.02 * rows, 1e-4 * pairs)
    client, specs, aborted, resumed = Client(loop), {}, set(), set()
    stems = [rng.choices(range(9), k=40), [index % 5 for index in range(40)]]
    for turn in range(60):
        live = [id for id in specs if id not in aborted and not client.replies[id].finish]
        event = rng.random()
        if event < 0.3:
            spec = random_spec(rng, 10 * turn, loop.context, stems)
            specs |= {choice.id: (spec, choice.choice) for choice in (spec, *spec.siblings)}
            client.submit(spec)
            if POISON not in spec.prompt:  # a later turn of this conversation may follow
                stems.append(spec.prompt + expected(spec, 0)[0])
        elif event < 0.35 and live:
            aborted.add(id := rng.choice(live))
            loop.abort([id, 999_999])
        elif event < 0.4 and live:
            resumed.add(id := rng.choice(live))
            spec, choice = specs[id]
            output = list(client.replies[id].tokens)
            client.submit(replace(spec, id=id, choice=choice, output=output, siblings=[]))
        elif event < 0.42:
            loop.reset_prefix_cache()
        step_and_check_progress(client, model)
    while loop.busy:
        step_and_check_progress(client, model)
        assert client.totals["steps"] < 20_000
    assert loop.scheduler.cache.usage == 0

    for id, (spec, choice) in specs.items():
        reply = client.replies[id]
        assert (reply.finish is None) == (id in aborted)
        if POISON in spec.prompt:
            assert not reply.tokens and (id in aborted or "NaN" in reply.fault.message)
            continue
        tokens, scores, prompt_scores = expected(spec, choice)
        assert reply.fault is None
        assert reply.tokens == (tokens[: len(reply.tokens)] if id in aborted else tokens)
        end = len(reply.tokens)
        assert [entry.logprob for entry in reply.logprobs] == scores[
            end - len(reply.logprobs) : end
        ]
        if id not in resumed and reply.tokens:
            assert len(reply.logprobs) == end
            if spec.sampling.prompt_logprobs is not None and choice == 0:
                assert [entry.logprob for entry in reply.prompt_logprobs] == prompt_scores
    return client.totals


def step_and_check_progress(client, model):
    busy, runs = client.loop.busy, len(model.batches)
    in_flight = getattr(client.loop, "_in_flight", None)
    step = client.step()
    assert len(model.batches) > runs or step.updates or in_flight or not busy, "nothing ran"
    limits = client.loop.scheduler.limits
    assert step.stats.running <= limits.sequences
    assert not busy or len(model.batches[-1].outputs) <= limits.outputs


@pytest.mark.parametrize(("method", "overlap"), LOOPS)
@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.wide(sample=5)
def test_every_sequence_gets_its_own_tokens_and_nothing_leaks(hybrid, method, overlap, monkeypatch):
    monkeypatch.setattr(adapters, "open_adapter", open_fake_adapter)
    monkeypatch.setattr(turns, "_LEAST_ROWS", 2)
    totals = Counter()
    for seed in range(fewer(40)):
        try:
            totals += play(seed, hybrid, method, overlap)
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error
    assert totals["preemptions"] and totals["prefix_hits"]
    assert not method or totals["draft_tokens"] > totals["accepted_tokens"] > 0
