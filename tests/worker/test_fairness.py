"""No request shuts out the others. Time is what the fake model pretends that its steps take."""

import pytest

from selfright.protocol.messages import Adapter, Sibling
from selfright.worker.scheduling import adapters
from tests.support.step_loop import sequence
from tests.worker.fake_model import fake_loop, open_fake_adapter
from tests.worker.test_scheduler import client_of, text

CHAT = 100_000


class Clock:
    """About SmolLM2-135M on two cores. It makes no audits: they are slow with so many seats."""

    def __init__(self, **options):
        self.loop, model = fake_loop(**{"pages": 6000, **options})
        model.cost = lambda rows, pairs: (0.012 * (1 + (rows / 6) ** 2) ** 0.5, pairs * 7e-7)
        self.now = self.last_step = 0.0
        self.finished = {}
        for id, length in ((-2, 1), (-1, 17)):
            self.loop.submit([sequence(id, text(length, 5), 2)])
            self.run_until(lambda: not self.loop.busy)

    def run_until(self, is_over):
        while not is_over():
            step = self.loop.step()
            self.last_step = step.stats.kernel_seconds
            self.now += self.last_step
            self.finished |= {update.id: self.now for update in step.updates if update.finish}

    def chat_after(self, seconds, length=36, **spec):
        """How long it takes, if it just missed the start of a step."""
        self.run_until(lambda: self.now > seconds)
        sent = self.now - self.last_step
        self.loop.submit([sequence(CHAT, [10, *text(length, 2)], 4, spec)])
        self.run_until(lambda: CHAT in self.finished)
        assert self.loop.busy
        return self.now - sent


def choices(id, n, prompt, max_tokens, **spec):
    siblings = [Sibling(id + choice, choice) for choice in range(1, n)]
    return sequence(id, prompt, max_tokens, {"siblings": siblings, **spec})


def prompts(count, length, max_tokens, **spec):
    own = ([id % 9, id // 9 % 9, id // 81 % 9, id // 729, *text(length)] for id in range(count))
    return [sequence(id, prompt, max_tokens, spec) for id, prompt in enumerate(own)]


FLOODS = {
    "512 choices": lambda: [choices(0, 512, text(6), 12)],
    "a long prompt with two choices": lambda: [choices(0, 2, text(6000), 2)],
    "2,048 prompts": lambda: prompts(2048, 0, 1, submission=1),
    "prompts that each fill a step": lambda: prompts(40, 150, 1, submission=1),
    "another key's requests": lambda: prompts(300, 0, 12, tenant="other"),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_chat_behind_a_flood_takes_under_2_s_and_under_5_percent_of_its_speed(flood):
    alone, shared = Clock(), Clock()
    for clock in (alone, shared):
        clock.loop.submit(FLOODS[flood]())
    assert shared.chat_after(4) < 2
    for clock in (alone, shared):
        clock.run_until(lambda: not clock.loop.busy)  # noqa: B023
    assert shared.now < 1.05 * alone.now


def test_a_prompt_of_some_length_passes_long_ones():
    clock = Clock()
    clock.loop.submit(prompts(3, 3000, 1))
    assert clock.chat_after(1, length=300) < 4
    assert not clock.finished.keys() & {0, 1, 2}


def seats_of(client, owner):
    return sum(map(owner, client.loop.scheduler.running))


def step(client, count):
    for _ in range(count):
        client.step()


def test_requests_share_the_seats_evenly_and_then_keep_them():
    client, _ = client_of(pages=400, max_num_seqs=12)
    for id in (100, 200, 300):
        client.submit(choices(id, 30, text(5, id), 60))
        step(client, 10)
    held = [seats_of(client, lambda s, id=id: s.spec.id == id) for id in (100, 200, 300)]
    assert held == [4, 4, 4]
    assert client.totals["preemptions"] == 6 + 4


def test_keys_share_the_seats_evenly_however_many_requests_they_send():
    client, _ = client_of(pages=400, max_num_seqs=12)
    client.submit(*prompts(40, 1, 60, tenant="many"))
    step(client, 2)
    client.submit(choices(100, 30, text(5), 60, tenant="one"))
    step(client, 10)
    assert seats_of(client, lambda s: s.spec.tenant == "one") == 6
    assert client.totals["preemptions"] == 6


def test_a_flood_that_fills_the_cache_gives_up_pages():
    client, _ = client_of(pages=40)
    client.submit(choices(0, 50, text(5), 100))
    step(client, 30)
    client.submit(sequence(CHAT, text(60, 3), 8))
    step(client, 9)
    assert client.finish_order == [CHAT]


def test_a_better_priority_shares_nothing():
    client, _ = client_of(pages=400, max_num_seqs=4, scheduling_policy="priority")
    client.submit(choices(0, 12, text(5), 5, priority=0))
    step(client, 2)
    client.run(sequence(CHAT, text(5, 3), 5, {"priority": 1, "tenant": "other"}))
    assert client.finish_order[-1] == CHAT and not client.totals["preemptions"]


def test_a_flood_is_not_starved_by_small_requests():
    client, _ = client_of(pages=400, max_num_seqs=4)
    client.run(choices(1000, 10, text(5), 3), *prompts(100, 1, 3))
    assert client.finish_order.index(1009) < 50


def test_a_few_choices_stay_together_under_load():
    client, _ = client_of(pages=600, max_num_seqs=64)
    client.submit(*(choices(10 * id, 4, [id % 9, id // 9], 20) for id in range(80)))
    step(client, 5)
    assert len({sequence.spec.id for sequence in client.loop.scheduler.running}) <= 20
    assert not client.totals["preemptions"]


@pytest.fixture
def one_slot(monkeypatch):
    monkeypatch.setattr(adapters, "open_adapter", open_fake_adapter)
    client, _ = client_of(pages=400, enable_lora=True, max_loras=1, scheduling_policy="priority")
    return client


def with_adapter(id, path, max_tokens, **spec):
    return sequence(
        id, text(5, id), max_tokens, {"adapter": path and Adapter("", path, ""), **spec}
    )


@pytest.mark.parametrize("worse", [{"priority": 5}, {"background": True}])
def test_waiting_for_an_adapters_slot_evicts_and_blocks_nobody(one_slot, worse):
    one_slot.submit(with_adapter(1, None, 30, **worse))
    one_slot.step()
    one_slot.submit(with_adapter(2, "1", 20))
    one_slot.step()
    one_slot.run(with_adapter(3, "2", 2, priority=1), with_adapter(4, None, 2, priority=2))
    assert one_slot.finish_order[:3] == [4, 2, 3] and not one_slot.totals["preemptions"]


def test_priority_evicts_only_the_holders_of_the_slot(one_slot):
    one_slot.submit(with_adapter(1, "1", 20, priority=3), with_adapter(2, None, 20, priority=5))
    one_slot.step()
    one_slot.run(with_adapter(3, "2", 2))
    assert one_slot.finish_order[0] == 3 and one_slot.totals["preemptions"] == 1
