"""A new step loop goes on from the pages that another left in a file, if they pass their checks."""

import os
import random

import numpy as np
import pytest
from msgspec.structs import replace

from selfright.cache import lasting
from tests.cache.support import flip, request, start

FAMILIES = ["llama", "gemma3", "deepseek_v3", "qwen3_5"]


@pytest.fixture
def file(monkeypatch):
    monkeypatch.setattr(lasting, "_LONG_TOKENS", 50)
    descriptor = os.memfd_create("cache")
    yield descriptor
    os.close(descriptor)


def abandon(client, spec, tokens):
    """Leaves a step that has run but was never committed. Returns the spec that resumes it."""
    client.submit(spec)
    while len(client.replies[spec.id].tokens) < tokens:
        client.step()
    client.loop.runner.run(client.loop.scheduler.schedule())
    return replace(spec, output=client.replies[spec.id].tokens)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_all_that_was_committed_is_adopted(family, dtype, file):
    [whole] = start(family, kv_cache_dtype=dtype).run(request())
    resumed = abandon(start(family, file, kv_cache_dtype=dtype), request(), 15)
    client = start(family, file, kv_cache_dtype=dtype)
    [reply] = client.run(resumed)
    assert (reply.tokens, reply.logprobs) == (whole.tokens, whole.logprobs[15:])
    # A state goes on from its last snapshot.
    assert client.totals["prefix_hits"] == (112 if family == "qwen3_5" else 114)


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_was_scribbled_on_is_computed_again(family, file):
    rng, hits = random.Random(0), []
    [whole] = start(family).run(request())
    for _ in range(12):
        os.ftruncate(file, 0)
        cut = rng.randint(1, 18)
        resumed = abandon(start(family, file, max_num_seqs=1), request(), cut)
        words = np.frombuffer(os.pread(file, os.fstat(file).st_size, 0), np.uint64)
        written = np.flatnonzero(words)
        for among in (written, written[written < 1 << 18]):  # anywhere, and among the seals
            flip(file, 8 * int(rng.choice(among)) + rng.randrange(8))
        client = start(family, file, max_num_seqs=1)
        [reply] = client.run(resumed)
        assert (reply.tokens, reply.logprobs) == (whole.tokens, whole.logprobs[cut:])
        hits.append(client.totals["prefix_hits"])
    assert min(hits) < 96 and max(hits) > 0


@pytest.mark.parametrize("was_seen", [False, True])
def test_a_reset_holds_whether_or_not_the_last_worker_saw_it(file, was_seen):
    first = start(file=file)
    first.run(request(1))
    if was_seen:
        first.loop.reset_prefix_cache(1)
    first.run(request(2))
    replies = start(file=file, resets=1).run(request(1), request(2))
    assert [reply.cached_tokens for reply in replies] == [0, 96 * was_seen]
