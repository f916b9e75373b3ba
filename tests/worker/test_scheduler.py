"""What the scheduler promises beyond right tokens: order, sharing, isolation and smoothness."""

import sys

import pytest

from selfright.protocol.config import SpeculativeConfig
from selfright.protocol.messages import Adapter, Image, Sibling
from selfright.protocol.progress import ProgressPage
from selfright.worker.sampling.rules import Rules
from selfright.worker.scheduling import adapters
from tests.support.step_loop import Client, sequence
from tests.worker.fake_model import PAGE, POISON, expected, fake_loop, open_fake_adapter


def text(length, start=0):
    return [(start + index * index // 3) % 9 for index in range(length)]


def client_of(**options):
    loop, model = fake_loop(**options)
    return Client(loop), model


def rows_run(model):
    return sum(len(batch.tokens) for batch in model.batches)


@pytest.mark.parametrize("states", [0, 40])
def test_choices_compute_their_prompt_once(states):
    client, model = client_of(pages=200, states=states)
    siblings = [Sibling(choice, choice) for choice in range(1, 9)]
    replies = client.run(sequence(0, text(202), 4, spec={"siblings": siblings}))
    assert all(reply.cached_tokens >= 192 for reply in replies[1:])
    assert rows_run(model) <= 202 + 9 * (10 + 4)
    assert len({tuple(reply.tokens) for reply in replies}) > 1


@pytest.mark.parametrize("states", [0, 8])
def test_a_conversation_finds_its_earlier_turns(states):
    client, _ = client_of(states=states)
    (first,) = client.run(sequence(1, text(41), 20))
    (faithful,) = client.run(sequence(2, text(41) + first.tokens + text(9)))
    (respelled,) = client.run(sequence(3, text(37) + [10] * 20))
    assert faithful.cached_tokens == 60
    assert respelled.cached_tokens == (32 if states else 36)


def test_a_rejected_drafts_state_is_never_a_snapshot():
    client, _ = client_of(states=50, speculative=SpeculativeConfig(num_speculative_tokens=2))
    for length in range(30, 70):  # some of them stop, against the draft, at the end of a page
        prompt = [index % 5 for index in range(length)]
        (reply,) = client.run(sequence(1, prompt, 30, stop_token_ids=(5, 6, 7, 8)))
        follow_up = sequence(2, [*prompt, *reply.tokens, 1], 2)
        assert client.run(follow_up)[0].tokens == expected(follow_up, 0)[0]
        client.loop.reset_prefix_cache()
    assert client.totals["draft_tokens"] > client.totals["accepted_tokens"]


def test_a_hybrid_model_learns_where_prompts_branch():
    client, _ = client_of(states=16)
    hits = [client.run(sequence(id, text(24) + [id] * 30))[0].cached_tokens for id in range(3)]
    assert hits == [0, 0, 24]


def test_a_repeated_prompt_that_fills_its_pages_computes_one_token():
    client, _ = client_of()
    first, *repeats = client.run(*(sequence(id, text(24), seed=0) for id in range(3)))
    assert [(reply.cached_tokens, reply.tokens) for reply in repeats] == [(23, first.tokens)] * 2


def test_salt_and_reset_keep_prefixes_apart():
    client, _ = client_of()

    def hit(id, **spec):
        return client.run(sequence(id, text(21), spec=spec))[0].cached_tokens

    assert [hit(0), hit(1), hit(2, cache_salt="a"), hit(3, cache_salt="a")] == [0, 20, 0, 20]
    assert [hit(4, cache_salt="b"), hit(5, cache_salt="")] == [0, 0]
    client.loop.reset_prefix_cache()
    assert hit(6) == 0


def test_freed_pages_are_used_before_fresh_ones():
    client, model = client_of(pages=1000, enable_prefix_caching=False)
    for id in range(20):
        client.run(sequence(id, text(30, id)))
    assert sum(page != [None] * PAGE for page in model.pages) == 10


def test_a_failed_sequence_leaves_no_page_to_find():
    client, _ = client_of(max_num_batched_tokens=8)
    bad, bystander = client.run(sequence(1, [*text(30), POISON]), sequence(2, text(5, 3)))
    assert bad.finish == "error" and "token 31" in bad.fault.message
    assert bystander.finish == "length"
    assert client.run(sequence(3, text(30)))[0].cached_tokens == 0


@pytest.mark.parametrize("place", ["rules", "kernel"])
def test_an_exception_in_sampling_fails_one_sequence(monkeypatch, place):
    client, model = client_of()
    owner, name = (Rules, "draw") if place == "rules" else (model, "_sample")
    original = getattr(owner, name)

    def faulty(first, second):
        result = original(first, second)
        if (result if place == "rules" else second).top_p == 0.5:
            raise ZeroDivisionError("injected")
        return result

    monkeypatch.setattr(owner, name, faulty)
    specs = [sequence(id, text(9, id), top_p=0.5 if id == 1 else 1.0) for id in range(3)]
    before, bad, after = client.run(*specs)
    assert (bad.fault.type, bad.fault.message) == ("ZeroDivisionError", "injected")
    assert "faulty" in bad.fault.traceback
    assert [before.tokens, after.tokens] == [expected(specs[id], 0)[0] for id in (0, 2)]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (sequence(1, []), "empty"),
        (sequence(1, [12]), "0 to 11"),
        (sequence(1, [1], spec={"output": [-1]}), "0 to 11"),
        (sequence(1, text(30), 4), "context of 32"),
        (sequence(1, [1], spec={"images": [Image(0, 1, 1, 1, b"", b"")]}), "no images"),
    ],
)
def test_a_sequence_that_cannot_run_is_refused_and_blocks_nobody(spec, words):
    client, _ = client_of(pages=8)
    refused, full = client.run(spec, sequence(2, text(30), 3))
    assert words in refused.fault.message
    assert len(full.tokens) == 3


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("priority", [2, 1, 0])])
def test_priority_counts_only_under_its_policy(policy, order):
    client, _ = client_of(max_num_seqs=1, scheduling_policy=policy)
    client.submit(sequence(0, text(5), spec={"priority": 5}))
    client.step()
    client.run(sequence(1, text(5), spec={"priority": 3}), sequence(2, text(5)))
    assert client.finish_order == order


def test_a_large_prompt_is_not_starved_by_a_stream_of_small_ones():
    client, _ = client_of(pages=16)
    for id in range(100):
        client.submit(sequence(id, text(60), 4) if id == 10 else sequence(id, text(3, id), 6))
        client.step()
    assert client.finish_order.index(10) <= 10


def test_a_rare_adapter_is_not_starved_by_a_popular_one(monkeypatch):
    opened = []
    monkeypatch.setattr(
        adapters, "open_adapter", lambda *a: opened.append(a[0].path) or open_fake_adapter(*a)
    )
    client, _ = client_of(enable_lora=True, max_loras=1)
    for id in range(60):
        adapter = Adapter("", "2" if id == 10 else "1", "")
        client.submit(sequence(id, text(3, id), 6, {"adapter": adapter}))
        client.step()
    assert client.finish_order.index(10) == 10
    assert opened == ["1", "2", "1"]


def test_an_overlapped_loop_launches_each_step_before_it_has_the_last_ones_tokens():
    client, model = client_of(overlap=True)
    specs = [sequence(id, text(5, id), 20) for id in range(3)]
    assert [reply.tokens for reply in client.run(*specs)] == [expected(s, 0)[0] for s in specs]
    assert [batch.tokens.tolist() for batch in model.batches[1:]] == [[-1, -2, -3]] * 19


def test_a_suspect_shares_no_step_until_it_is_cleared():
    progress = ProgressPage.create()
    client, model = client_of(progress=progress)
    steps, run = [], model.run
    model.run = lambda batch: (steps.append(progress.running), run(batch))
    suspects = [sequence(id, text(5, id), 12, spec={"alone_until": 4}) for id in (1, 2)]
    client.run(*suspects, sequence(3, text(5), 12), sequence(4, text(6), 12))
    assert steps[0] == [1]
    for id in (1, 2):
        assert [step for step in steps if id in step][:4] == [[id]] * 4
    assert [1, 2, 3, 4] in steps
    assert progress.running == []
    progress.close()


def slow_client():
    """About SmolLM2-360M on two cores."""
    client, model = client_of(pages=2000)
    model.cost = lambda rows, pairs: (0.02 * (1 + (rows / 5) ** 2) ** 0.5, pairs * 1.5e-6)
    client.run(sequence(99, text(17, 5), 2))
    return client


@pytest.mark.parametrize("cached", [0, 2600])
def test_a_long_prompt_stalls_no_stream(cached):
    client = slow_client()
    if cached:  # its first chunk is then far deeper than the steps measured before it
        client.run(sequence(3, text(cached), 1))
        client.run(sequence(4, text(300, 4), 1))
    client.submit(sequence(1, text(4, 1), 500))
    client.step()
    client.submit(sequence(2, text(3000), 1))
    waits = []
    while not client.replies[2].finish:
        step = client.step()
        assert step.updates[0].id == 1
        waits.append(step.stats.kernel_seconds)
    assert max(waits) < 0.4
    assert sum(waits) / len(waits) > 0.2


def test_with_no_stream_to_wait_steps_last_about_a_second():
    client = slow_client()
    client.submit(sequence(1, text(1500), 1))
    seconds = []
    while client.loop.busy:
        seconds.append(client.step().stats.kernel_seconds)
    assert all(0.6 < step < 1.3 for step in seconds[:-1])


def test_short_prompts_pass_a_long_one_without_starving_it():
    client = slow_client()
    client.submit(sequence(0, text(500), 1))
    client.step()
    for id in range(100, 400):
        client.submit(sequence(id, text(3, id), 1))
    client.run()
    assert 20 < client.finish_order.index(0) < 300


def calls_per_token(running, waiting):
    """Python's function calls stand in for time, which a test cannot measure."""
    loop, model = fake_loop(pages=4 * running + 300, max_num_seqs=running)
    loop.submit(sequence(id, [id % 9], 8) for id in range(running + waiting))
    calls = tokens = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += "selfright" in frame.f_code.co_filename

    sys.setprofile(count)
    try:
        for _ in range(16):
            tokens += sum(len(update.tokens) for update in loop.step().updates)
    finally:
        sys.setprofile(None)
    assert tokens == 16 * running == rows_run(model)
    return calls / tokens


def test_work_per_token_is_flat():
    base = calls_per_token(16, 100)
    assert calls_per_token(256, 300) <= base
    assert calls_per_token(16, 20_000) <= base


def with_background_work(client, count=200):
    spec = {"background": True}
    client.submit(*(sequence(100 + n, [n % 9, *text(60, n)], 150, spec=spec) for n in range(count)))


def test_background_steps_are_short_and_a_live_prompt_has_the_next_to_itself():
    client = slow_client()
    with_background_work(client)
    steps = [client.step() for _ in range(120)]
    assert 0.2 < max(step.stats.kernel_seconds for step in steps) < 0.4
    client.submit(sequence(1, text(30, 3), 20))
    for _ in range(20):
        assert [update.id for update in client.step().updates] == [1]
    assert client.replies[1].finish


def test_background_work_keeps_one_step_in_a_hundred():
    client = slow_client()
    with_background_work(client, 1)
    client.submit(sequence(1, text(30, 3), 500))
    steps = [client.step() for _ in range(303)]
    assert sum(step.updates[0].id == 100 for step in steps) == 3


@pytest.mark.parametrize("options", [{"pages": 60}, {"pages": 2000, "max_num_seqs": 2}])
def test_a_live_sequence_takes_the_place_of_background_ones(options):
    client, _ = client_of(**options)
    with_background_work(client, 4)
    client.step()
    client.submit(sequence(1, text(150, 3), 1))
    assert [update.id for update in client.step().updates] == [1]
    assert client.totals["preemptions"]
