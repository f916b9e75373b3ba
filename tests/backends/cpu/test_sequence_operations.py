"""Attention and the recurrent operations, with their caches, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from selfright.backends.interface import Batch
from selfright.ops import Attention, DeltaRule, StateSpace
from tests.backends.cpu.support import (
    ISAS,
    Case,
    assert_batching_changes_no_bit,
    assert_close,
    assert_same_bits,
    ints,
    normal,
    one_sequence,
    ready,
    vector,
    vector_of,
)

pytestmark = pytest.mark.parametrize("isa", ISAS)

CACHE_DTYPES = ["float32", "float16", "int8"]
LENGTHS = (1, 16, 17, 50)
LONG = (3, 1100)  # several of the spans that threads may share


def attention(heads, kv_heads, dim, window=None, lengths=LENGTHS, kind="paged", sinks=(), **more):
    # Twice the usual scale makes attention peaked, so that a wrong token shows.
    spec = Attention(heads, kv_heads, dim, 2 * dim**-0.5, window)

    def operate(ops, fused):
        _, q, k, v = ops.split(fused, [1, heads * dim, kv_heads * dim, kv_heads * dim])
        return getattr(ops, f"{kind}_attention")(q, k, v, spec, *sinks)

    return Case(
        operate, (1 + (heads + 2 * kv_heads) * dim,), lengths, whole=kind == "dense", **more
    )


def narrow_values(ops, q, k, v):
    return ops.paged_attention(q, k, v, Attention(4, 2, 24, 0.4), value_dim=13)


def with_distances(kind, window=None, radius=None, reach=None, lengths=(1, 17, 50, 300)):
    """`reach` bounds the random counts of rows seen. They pass a sequence's ends, and zero."""
    spec = Attention(4, 2, 16, 0.5, window)
    bias = None if radius is None else vector(4 * (2 * radius + 1))
    sides = 2 if kind == "dense" else 1

    def operate(ops, fused, counts):
        attend = getattr(ops, f"{kind}_attention")
        seen = {"reach" if kind == "dense" else "ahead": counts} if reach else {}
        return attend(*ops.split(fused, [64, 32, 32]), spec, distance_bias=bias, **seen)

    def whole_numbers(fused, counts):
        counts[:] = np.round((counts + 1) * (reach or 0) / 3)

    whole = kind == "dense" or bool(reach)
    return Case(operate, (128, sides), lengths, whole=whole, edit=whole_numbers)


def latent(heads, width, rope, lengths=LENGTHS):
    widths = [1, heads * width, heads * rope, width, rope]

    def operate(ops, fused, selected=None):
        scale = 2 * (width + rope) ** -0.5
        return ops.latent_attention(*ops.split(fused, widths)[1:], scale, selected)

    return Case(operate, (sum(widths),), lengths)


def selection(heads, dim, count, lengths=LENGTHS, **more):
    widths = [1, heads * dim, dim, heads]

    def operate(ops, fused):
        return ops.select_for_attention(*ops.split(fused, widths)[1:], count)

    return Case(operate, (sum(widths),), lengths, **more)


def sparse(heads, width, rope, count, lengths=LENGTHS):
    dense, indexer = latent(heads, width, rope), selection(20, 8, count)

    def operate(ops, fused, indexed):
        return dense.operate(ops, fused, indexer.operate(ops, indexed))

    return Case(operate, dense.widths + indexer.widths, lengths)


def convolution(width, taps, bias=None):
    def operate(ops, x):
        return ops.causal_conv(ops.split(x, [1, width])[1], vector(width * taps), bias)

    return Case(operate, (1 + width,), (1, 2, 3, 21))


def gated_convolution(width, taps, bias=None):
    def operate(ops, x):
        return ops.gated_conv(*ops.split(x, [width] * 3), vector(width * taps), bias)

    return Case(operate, (3 * width,), (1, 2, 3, 21))


def mamba(heads, groups, dim, state_dim, **more):
    spec = StateSpace(heads, groups, dim, state_dim, *(vector(heads, seed) for seed in range(3)))
    widths = [heads * dim, groups * state_dim, groups * state_dim, heads]
    return Case(lambda ops, x: ops.state_space(*ops.split(x, widths), spec), (sum(widths),), **more)


def delta(key_heads, heads, key_dim, dim, **more):
    spec = DeltaRule(key_heads, heads, key_dim, dim, vector(heads), vector(heads, 1))
    widths = [key_heads * key_dim, key_heads * key_dim, heads * dim, heads, heads]
    return Case(lambda ops, x: ops.gated_delta(*ops.split(x, widths), spec), (sum(widths),), **more)


def stretch_the_gates(x):
    x[::2, -4:] *= 200  # softplus and sigmoid far past where exp overflows


def zero_some_tokens(x):
    x[::5] = 0


PAGED = {
    "one-head": attention(1, 1, 16),
    "grouped": attention(9, 3, 64),
    "many-to-one": attention(17, 1, 8),
    "odd-head": attention(4, 2, 21),
    "head-of-80": attention(7, 1, 80),
    "head-of-256": attention(2, 1, 256, lengths=(33,)),
    "zeros": attention(2, 1, 16, edit=zero_some_tokens),
    "page-of-48": attention(2, 1, 16, lengths=(47, 48, 330), options={"page_size": 48}),
    **{f"window-{n}": attention(2, 1, 16, n) for n in (1, 5, 16, 33)},
    "long": attention(2, 1, 16, lengths=LONG),
    "long-window": attention(2, 1, 16, 300, LONG),
    "sinks": attention(6, 2, 16, 5, sinks=[vector_of([-200, -1, 0, 2, 5, 20])]),
    "sinks-long": attention(2, 1, 16, lengths=(3, 600), sinks=[vector_of([3, 8])]),
    "distance-bias": with_distances("paged", radius=20),
    "chunks-7": attention(4, 1, 16, 7, sinks=[None, None, None, True]),
    "chunks-300": attention(2, 1, 16, 300, (3, 700), sinks=[None, None, None, True]),
    "narrow-values": Case(narrow_values, (96, 48, 26), LENGTHS),
    "latent": latent(5, 24, 6),
    "latent-wide": latent(2, 512, 64, (18,)),
    "latent-long": latent(2, 13, 4, (600,)),
    "sparse": sparse(5, 24, 6, 9),
}
STATEFUL = {
    **{f"conv-{n}-{taps}": convolution(n, taps) for n, taps in [(1, 2), (37, 4), (530, 7)]},
    "conv-bias": convolution(530, 4, vector(530)),
    "gated-conv": gated_convolution(37, 3),
    "gated-conv-bias": gated_convolution(530, 2, vector(530)),
    "mamba": mamba(4, 2, 64, 16),
    "mamba-odd": mamba(3, 1, 37, 7),
    "mamba-extreme-steps": mamba(4, 4, 8, 8, edit=stretch_the_gates),
    "delta": delta(2, 4, 16, 16),
    "delta-odd": delta(1, 3, 7, 37),
    "delta-128": delta(1, 1, 128, 128, lengths=(5,)),
    "delta-zeros": delta(1, 2, 8, 8, edit=zero_some_tokens),
    "delta-extreme-gates": delta(1, 2, 8, 8, edit=stretch_the_gates),
}
CASES = {
    **{
        f"{name}-{dtype}": replace(case, options={**case.options, "cache_dtype": dtype})
        for name, case in PAGED.items()
        for dtype in CACHE_DTYPES
    },
    "dense": attention(3, 3, 72, kind="dense"),
    "dense-odd": attention(4, 2, 5, kind="dense"),
    "dense-long": attention(1, 1, 16, lengths=(3, 600), kind="dense"),
    "dense-distance-bias": with_distances("dense", radius=20),
    "dense-reach": with_distances("dense", reach=9),
    "dense-long-reach-and-bias": with_distances("dense", radius=280, reach=400, lengths=(600,)),
    "ahead": with_distances("paged", window=20, reach=30),
    "sparse-long": sparse(2, 13, 4, 270, (330,)),  # the selected tokens fill more than a span
    **STATEFUL,
}
SELECTIONS = {
    **{dtype: selection(37, 21, 7, options={"cache_dtype": dtype}) for dtype in CACHE_DTYPES},
    "ties": selection(2, 8, 5, edit=zero_some_tokens),
    "long": selection(3, 4, 6, (1500,)),  # more tokens than a task takes, and scores than are held
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(isa, name):
    assert_close(CASES[name].run(isa), CASES[name].expected, 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_batching_changes_no_bit(isa, name):
    assert_batching_changes_no_bit(CASES[name], isa, (1, 2, 1, 5, 1, 16, 3, 33, 1, 200))


MANY_HEADS = {
    "grouped": attention(24, 2, 16, lengths=(2, 520), sinks=[vector(24)]),
    "window": attention(8, 1, 16, 100, (2, 520), options={"cache_dtype": "int8"}),
    "latent": latent(16, 24, 6, (2, 520)),
    "sparse": sparse(8, 13, 4, 270, (2, 300)),
}


@pytest.mark.parametrize("name", MANY_HEADS)
def test_more_threads_than_spans_change_no_bit(isa, name):
    """Single rows fall on both sides of a span's end."""
    case, chunks = MANY_HEADS[name], (1, 1, 1, 252, 1, 1, 1, 2, 250, 1)
    whole = case.run(isa)
    assert_close(whole, case.expected, 2e-5)
    for threads in (3, 24):
        assert_same_bits(case.run(isa, chunks, threads=threads), whole)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "context", "tasks"),
    [(8, 2, 200, [2]), (8, 2, 600, [6, 8]), (32, 1, 200, [8]), (32, 1, 600, [12, 16])],
)
def test_decoding_offers_many_threads_enough_tasks(isa, heads, kv_heads, context, tasks):
    """Each run of several tasks ends in a barrier, so writing the cache must not be one."""
    case = attention(heads, kv_heads, 16)
    program = ready(isa, case.forward, 1, pages=38, threads=16)
    batch = one_sequence(normal(1, *case.widths))
    batch.computed, batch.pages = ints(context), ints(range(38))
    assert [count for _, count, _, _ in program.survey(batch) if count > 1] == tasks


@pytest.mark.parametrize("name", SELECTIONS)
def test_the_same_tokens_are_selected_as_by_the_reference_in_any_batch(isa, name):
    assert_same_bits(SELECTIONS[name].run(isa), SELECTIONS[name].expected)
    assert_batching_changes_no_bit(SELECTIONS[name], isa, (1, 2, 5, 16, 33, 200))


def test_selecting_every_token_gives_the_bits_of_dense_attention(isa):
    assert_same_bits(sparse(5, 24, 6, 50).run(isa), PAGED["latent"].run(isa))


def test_a_listed_position_that_a_row_cannot_see_reads_its_own_token(isa):
    def run(position):
        def list_it(x, selected):
            selected[:] = position

        return Case(PAGED["latent"].operate, (*PAGED["latent"].widths, 1), edit=list_it).run(isa)

    own = normal(27, *PAGED["latent"].widths)[:, -30:-6]
    for position in (-1, 1e9, np.nan):
        assert_close(run(position), np.tile(own, 5))


def test_a_sink_takes_its_share_of_the_softmax(isa):
    """With keys of zero, each of n tokens weighs 1 / (n + exp(sink))."""

    def zero_keys_and_unit_values(x):
        x[:, 33:49], x[:, 49:] = 0, 1

    sinks = np.array([0.5, 200])
    case = attention(
        2, 1, 16, lengths=(20,), sinks=[vector_of(sinks)], edit=zero_keys_and_unit_values
    )
    tokens = np.arange(1, 21)[:, None]
    assert_close(case.run(isa), np.repeat(tokens / (tokens + np.exp(sinks)), 16, 1))


def test_the_page_size_changes_no_bit(isa):
    case = CASES["long-window-float16"]
    assert_same_bits(case.run(isa, page_size=48), case.run(isa))


def test_a_float16_cache_clamps_what_it_cannot_hold(isa):
    def enlarge_the_values(x):
        x[:, -16:] *= 1e5

    case = attention(1, 1, 16, edit=enlarge_the_values, options={"cache_dtype": "float16"})
    assert np.abs(case.run(isa)[0]).max() == 65504
    assert_close(case.run(isa), case.expected)


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize("name", ["odd-head", "window-5", "latent"])
def test_nans_left_in_a_reused_page_reach_nobody(isa, name, dtype):
    case = PAGED[name]
    x = normal(32, *case.widths)
    program = ready(isa, case.forward, 32, pages=2, cache_dtype=dtype)
    program.run(one_sequence(x[:19]))
    healthy = program.result().copy()

    program.run(one_sequence(x * np.nan))
    program.run(one_sequence(x[:19]))
    assert_same_bits(program.result(), healthy)


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize("column", [16, 32, 48], ids=["query", "key", "value"])
def test_attention_does_not_hide_a_nan(isa, column, dtype):
    x = normal(20, 49)
    x[19, column] = np.nan
    program = ready(isa, PAGED["one-head"].forward, 20, pages=2, cache_dtype=dtype)
    program.run(one_sequence(x))
    assert not np.isfinite(program.result()[19]).all()


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize("name", ["one-head", "grouped", "window-5", "latent"])
def test_a_nan_reaches_no_earlier_row(isa, name, dtype, rows=(259, 257, 256, 255, 19, 1)):
    """The later row may be a draft, which is then rejected."""
    x = normal(rows[0] + 1, *PAGED[name].widths)
    program = ready(isa, PAGED[name].forward, len(x), pages=17, cache_dtype=dtype)
    program.run(one_sequence(x))
    healthy = program.result().copy()
    for row in rows:
        x[row] = np.nan
        program.run(one_sequence(x))
        assert_same_bits(program.result()[:row], healthy[:row])
        assert not np.isfinite(program.result()[row]).any()


def test_two_sequences_may_share_their_first_pages(isa):
    case = PAGED["odd-head"]
    x = normal(21, *case.widths)
    program = ready(isa, case.forward, 21, pages=4)
    program.run(one_sequence(x))
    tail = program.result()[16:].copy()
    batch = one_sequence(np.concatenate([x[16:], x[16:]]))
    batch.row_starts, batch.computed = ints(0, 5, 10), ints(16, 16)
    batch.pages = ints([0, 2], [0, 3])
    program.run(batch)
    assert_same_bits(program.result(), np.concatenate([tail, tail]))


@pytest.mark.parametrize("name", ["conv-37-4", "gated-conv", "delta-odd", "mamba-odd"])
def test_a_sequence_goes_on_from_the_state_saved_after_any_row(isa, name):
    case = STATEFUL[name]
    x = normal(9, *case.widths)
    program = ready(isa, case.forward, 9, states=6)

    def run(first, slot, saves):
        rows = len(saves)
        batch = Batch(ints(*[0] * rows), ints(0, rows), ints(first), ints([0]), ints())
        batch.inputs, batch.state_in, batch.state_out = {"x": x[first:]}, ints(slot), ints(*saves)
        program.run(batch)
        return program.result().copy()

    whole = run(0, -1, [3, 0, -1, -1, 2, -1, -1, 1, -1])
    for first, slot in [(1, 3), (2, 0), (5, 2), (8, 1), (2, 0)]:
        assert_same_bits(run(first, slot, [-1] * (9 - first)), whole[first:])
    # The slot that is read is overwritten by the first row, while the next rows still need it.
    assert_same_bits(run(5, 2, [2, 4, 5, -1]), whole[5:])
    for first, slot in [(6, 2), (7, 4), (8, 5)]:
        assert_same_bits(run(first, slot, [-1] * (9 - first)), whole[first:])


def test_each_layer_has_its_own_cache(isa):
    spec, rule = Attention(2, 2, 8, 1.0), DeltaRule(2, 2, 8, 8, vector(2), vector(2, 1))

    def operate(ops, x, gates):
        for seed in range(2):
            x = ops.add(x, ops.paged_attention(x, x, x, spec))
            x = ops.causal_conv(x, vector(48, seed))
            x = ops.add(x, ops.gated_delta(x, x, x, gates, gates, rule))
        return x

    case = Case(operate, (16, 2), spread=0.3)
    assert_close(case.run(isa, chunks=(3,)), case.expected, 1e-4)
