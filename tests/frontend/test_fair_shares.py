"""The queue's limit and a worker's window leave room for whoever has less."""

from collections import Counter
from itertools import count

import pytest

from selfright.frontend.metrics import Metrics
from selfright.frontend.requests.preparation import Preparer
from selfright.frontend.supervision.holdings import LiveSequences
from selfright.frontend.supervision.journal import Journal
from selfright.frontend.supervision.router import Assignment
from selfright.protocol.messages import Ready
from selfright.sampling_params import SamplingParams
from tests.frontend.test_supervision_rules import CONFIG, SETTLED

SUBMISSIONS = count(1)
PREPARER = Preparer(CONFIG, Ready(SETTLED, 500), None)


def request(n=1, tenant="", priority=0):
    checked = PREPARER.check(SamplingParams(n=n), None)
    made = PREPARER.prepare(
        [1], checked, True, request_id="id", adapter=None, priority=priority, arrived_at=0
    )
    made.tenant, made.submission = tenant, next(SUBMISSIONS)
    return made


def admitted(live, sizes, tenant=""):
    total = 0
    for size in sizes:
        if live.has_room(newcomer := request(tenant=tenant), size, limit=100):
            live.change(newcomer, size)
            total += 1
    return total


def test_a_huge_request_leaves_the_queue_to_smaller_ones():
    live = LiveSequences()
    assert admitted(live, [5000, 5000, 51]) == 1
    assert admitted(live, [1] * 200) == 99


def test_a_key_that_fills_the_queue_leaves_another_half_of_it():
    live = LiveSequences()
    assert [admitted(live, [1] * 200, tenant) for tenant in "aba"] == [100, 50, 0]


def test_the_queue_is_bounded_whatever_the_sizes():
    live = LiveSequences()
    admitted(live, [size for size in range(100, 0, -1) for _ in range(100 // size)])
    assert 100 < len(live) < 100 * 5.2  # the sum of 1/k up to 100


@pytest.fixture
def held():
    """Adds requests, and says how many sequences the worker then holds of each."""
    journal, assignment = Journal(True, Metrics("m"), 64), Assignment(64, 8192)

    def add(*requests):
        for each in requests:
            journal.add(each)
        journal.dispatch([assignment])
        counts = Counter(sequence.request for sequence in assignment.sequences.values())
        return [counts[each] for each in requests]

    return add


def test_a_full_window_takes_in_whoever_has_less(held):
    assert held(request(500)) == [128]
    assert held(request(500)) == [64]
    assert held(request(priority=1)) == [0]
    assert held(request()) == [1]


def test_a_window_that_one_key_has_filled_takes_in_another(held):
    assert sum(held(*(request(tenant="a") for _ in range(200)))) == 128
    assert held(request(tenant="b")) == [1]


def test_a_few_choices_reach_the_worker_together(held):
    counts = held(*(request(4) for _ in range(200)))
    assert counts[:28] == [4] * 28 and sum(counts) == 128
