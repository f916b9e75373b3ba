"""Sliding windows have page tables of their own, and give back the pages that they have passed."""

import pytest

from selfright.ops import Attention, record
from selfright.ops.tables import choose_tables
from selfright.worker.start.memory import Needs
from tests.support.step_loop import Client, sequence
from tests.worker.fake_model import PAGE, expected, fake_loop
from tests.worker.test_scheduler import text

WINDOW = 32
FIVE_TO_ONE = (None, *[WINDOW] * 5)


def layers(*kinds):
    """Each kind is (layers, head_dim, window)."""

    def forward(ops):
        for count, dim, window in kinds:
            for _ in range(count):
                x = ops.input(f"x{dim}", dim)
                result = ops.paged_attention(x, x, x, Attention(1, 1, dim, 1.0, window))
        return result

    return record(forward)


@pytest.mark.parametrize(
    ("kinds", "tables"),
    [
        ([(40, 256, 1024), (8, 256, None)], (None, *[1024] * 5)),
        ([(29, 256, 1024), (5, 256, None)], (None, *[1024] * 6)),
        ([(12, 256, 512), (3, 512, None)], (None, 512, 512)),
        ([(32, 128, 4096)], (4096,)),
        ([(1, 128, 4096), (35, 128, None)], (None,)),  # a table for it would waste more
        ([(12, 64, 32768), (12, 64, None)], (None,)),  # no sequence outgrows this window
    ],
)
def test_tables_are_about_equally_full(kinds, tables):
    assert choose_tables(layers(*kinds), context=32768) == tables


def test_32_windows_of_context_take_under_a_quarter_of_the_memory():
    length = 32 * WINDOW
    whole = len(FIVE_TO_ONE) * length // PAGE
    loop, model = fake_loop(pages=length, windows=FIVE_TO_ONE, max_num_batched_tokens=WINDOW)
    spec = sequence(1, text(length - 8), 8)
    assert Client(loop).run(spec)[0].tokens == expected(spec, 0)[0]
    assert sum(page != [None] * PAGE for page in model.pages) < whole / 4
    planned = Needs(0, 0, 1, 0, PAGE, windows=FIVE_TO_ONE)
    assert planned.cache_bytes(length) < Needs(0, 0, 1, 0, PAGE).cache_bytes(length) / 4


def test_the_longest_context_fits_alone():
    loop, _ = fake_loop(pages=30, windows=FIVE_TO_ONE)
    assert loop.context > 3 * 30 * PAGE
    client, spec = Client(loop), sequence(1, text(loop.context - 20), 21)
    assert client.run(spec)[0].tokens == expected(spec, 0)[0]
    assert not client.totals["preemptions"]


def test_a_prefix_is_found_near_a_prompts_end_and_where_prompts_have_branched():
    client = Client(fake_loop(pages=1000, windows=FIVE_TO_ONE)[0])

    def cached(shared, ending):
        spec = sequence(1, text(shared) + [ending] * (400 - shared), 30)
        (reply,) = client.run(spec)
        assert reply.tokens == expected(spec, 0)[0]
        return reply.cached_tokens

    assert [cached(400, 9), cached(400, 9), cached(380, 9)] == [0, 399, 380]
    assert cached(100, 9) < cached(100, 10) == 100
