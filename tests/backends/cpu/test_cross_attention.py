"""The operations of encoder-decoder and speech models, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from selfright.backends.interface import Batch
from selfright.ops import Attention
from tests.backends.cpu.support import (
    ISAS,
    REFERENCE,
    Case,
    assert_close,
    assert_same_bits,
    backend_for,
    ints,
    linear,
    normal,
)

pytestmark = pytest.mark.parametrize("isa", ISAS)

SPEC = Attention(4, 2, 21, 0.4)
LENGTHS = ints(3, 290)
PAGES = np.stack([ints(7, *[-1] * 18), np.delete(np.arange(20, dtype=np.int32), 7)[::-1]])
QUERIES = normal(9, 84)
ASKED = Batch(
    tokens=ints(*[0] * 9),
    row_starts=ints(0, 5, 9),
    computed=ints(0, 2),
    pages=ints(20, 21)[:, None],
    outputs=ints(),
    inputs={"q": QUERIES},
    encoder_pages=PAGES,
    encoder_lengths=LENGTHS,
)


def reader(isa, **options):
    """A program that reads what another one has written."""

    def write(ops):
        return ops.write_cache(*ops.split(ops.input("kv", 84), [42, 42]), SPEC, "layer")

    def read(ops):
        q = ops.input("q", 84)
        scores = ops.cross_scores(ops.split(q, [21, 63])[0], SPEC, "layer", 1, 295)
        return {"mixed": ops.cross_attention(q, SPEC, "layer"), "scores": scores}

    backend = backend_for(isa, **options)
    writer, program = backend.record(write, 293, 1), backend.record(read, 9, 1)
    backend.load()
    backend.allocate_cache(22, 0)
    inputs = {"kv": normal(293, 84)}
    writer.run(Batch(ints(*[0] * 293), ints(0, 3, 293), ints(0, 0), PAGES, ints(), inputs=inputs))
    return program


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_it_matches_the_reference_in_any_batch(isa, dtype):
    ours, theirs = reader(isa, cache_dtype=dtype, threads=3), reader(REFERENCE, cache_dtype=dtype)
    ours.run(ASKED)
    theirs.run(ASKED)
    mixed, scores = ours.result().copy(), ours.result("scores")
    assert_close(mixed, theirs.result(), 2e-5)
    np.testing.assert_allclose(scores, theirs.result("scores"), atol=1e-5)
    assert np.isfinite(scores).sum(axis=1).tolist() == [3] * 5 + [290] * 4

    last = Batch(ints(0), ints(0, 1), ints(5), ints(21)[None], ints(), inputs={"q": QUERIES[-1:]})
    ours.run(replace(last, encoder_pages=PAGES[1:], encoder_lengths=LENGTHS[1:]))
    assert_same_bits(ours.result(), mixed[-1:])


@pytest.mark.parametrize(
    "wrong",
    [
        {"encoder_pages": None},
        {"encoder_lengths": ints(3)},
        {"encoder_lengths": ints(0, 290)},
        {"encoder_lengths": ints(17, 290)},
        {"encoder_lengths": ints(3, 305)},
    ],
)
def test_pages_that_are_not_there_are_refused(isa, wrong):
    with pytest.raises(ValueError, match="encoder"):
        reader(isa).run(replace(ASKED, **wrong))


def test_strided_windows_start_afresh_with_each_sequence(isa):
    case = Case(lambda ops, even, odd: ops.strided_windows(even, odd), (37, 37), whole=True)
    assert_same_bits(case.run(isa, threads=2), case.expected)


@pytest.mark.parametrize(("times", "bands", "length"), [(8, 6, 20), (2, 5, 5), (4, 130, 9)])
def test_conv2d_matches_the_reference_in_any_batch(isa, times, bands, length):
    layer = linear(5, 3 * 9, bias=True)
    width = times * 3 * bands
    case = Case(lambda ops, x: ops.conv2d(x, layer, "gelu", bands, length), (width,), whole=True)
    assert_close(case.run(isa), case.expected)
    assert_same_bits(case.run(isa, together=False, threads=3), case.run(isa))
