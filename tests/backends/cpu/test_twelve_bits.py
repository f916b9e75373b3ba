"""The default for 16-bit weights where 16-bit integer products are the fastest."""

from dataclasses import replace

import numpy as np
import pytest

from selfright.backends.cpu.weights import TWELVE_BIT_ISAS
from selfright.ops.matrices import Dense, Fp8
from tests.backends.cpu import rounding
from tests.backends.cpu.support import (
    FLOAT32,
    ISAS,
    assert_panels_side_by_side_change_no_bit,
    assert_row_counts_change_no_bit,
    matrix,
    matrix_of,
    normal,
    product,
    stored,
)

FLOAT16, BFLOAT16 = Dense("float16"), Dense("bfloat16")
pytestmark = pytest.mark.parametrize("isa", ISAS)


def errors(actual, expected):
    """Of each row, against its size."""
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("format", [FLOAT16, BFLOAT16], ids=str)
def test_weights_move_by_half_a_level_at_most_and_only_on_some_cpus(isa, format):
    weights = matrix(35, 320, format)
    truth, kept = map(rounding.rotate, (weights.decode(), stored(isa, weights, exact=False)))
    levels = np.abs(kept - truth) / np.abs(truth).max(1, keepdims=True) * 2047
    assert levels.max() == pytest.approx(0.5 * (isa in TWELVE_BIT_ISAS[format]), abs=0.002)


def test_what_must_stay_exact_does(isa):
    weights = matrix(9, 64, BFLOAT16)
    for kept, options in [
        (weights, {"exact": True}),
        (weights, {"exact": False, "exact_weights": True}),
        (replace(weights, min_bits=None), {"exact": False}),
        *((matrix(9, 64, format), {"exact": False}) for format in (FLOAT32, Fp8(32))),
        (matrix(9, 70, BFLOAT16), {"exact": False}),  # padding would outweigh the saving
    ]:
        np.testing.assert_array_equal(stored(isa, kept, **options), kept.decode())


@pytest.mark.parametrize(
    "shape", [(1, 33, 64), (3, 70, 150), (13, 31, 1088), (270, 170, 1030)], ids=str
)
def test_products_are_closer_than_with_bfloat16_activations(isa, shape):
    rows, outputs, inputs = shape
    weights, x = matrix(outputs, inputs, FLOAT16, reorder=rows == 3), normal(rows, inputs)
    x[1:2, :64] = 0
    x[2:3, 5] = 3e4
    x[3:6] *= np.array([1e-20, 1e10, 1e30], np.float32)[: max(0, rows - 3), None]
    actual, truth = product(isa, weights, x, exact=False), weights.decode().astype(np.float64)
    rounded = errors(rounding.to_bfloat16(x) @ truth.T, x @ truth.T)
    assert errors(actual, x @ truth.T).max() < rounded.mean() / 2
    # Nearly all of that is the weights' share.
    kept = stored(isa, weights, exact=False).astype(np.float64)
    assert errors(actual, x @ kept.T).max() < 2e-4


def test_the_largest_integers_overflow_no_sum(isa):
    """Once they are rotated, every weight is at its extreme, and so is the activations' total.

    Or one activation is, and Winograd's identity, which more than eight rows take, adds them up.
    """
    unrotate = rounding.rotate(np.eye(64, dtype=np.float32)).T
    signs = np.concatenate([np.ones((1, 64)), np.sign(normal(2, 64)), np.eye(64)[:4]])
    rows = np.tile(np.concatenate([signs, -signs]) @ unrotate, 9).astype(np.float32)
    weights = matrix_of(FLOAT16, rows.astype(np.float16))
    for x in (*np.split(rows, 2), rows, np.repeat(rows, 3, axis=0)):
        assert errors(product(isa, weights, x, exact=False), x @ rows.T).max() < 1e-3


def test_row_counts_and_threads_change_no_bit(isa):
    assert_row_counts_change_no_bit(isa, matrix(40, 300, FLOAT16), exact=False)
    assert_panels_side_by_side_change_no_bit(isa, FLOAT16, exact=False)
    # So many long rows are shared among several panels.
    assert_row_counts_change_no_bit(isa, matrix(170, 1030, FLOAT16), (1, 30, 260), exact=False)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nothing_non_finite_is_hidden(isa, bad):
    values, x = normal(3, 310).astype(np.float16), normal(3, 310)
    values[1, 309] = x[1, 3] = x[2, 300] = bad
    result = product(isa, matrix_of(FLOAT16, values), x, exact=False)
    assert np.isfinite(result).tolist() == [[True, False, True], [False] * 3, [False] * 3]


def test_zeros_give_zeros(isa):
    values, x = normal(2, 64).astype(np.float16), normal(2, 64)
    values[0] = x[0] = 0
    result = product(isa, matrix_of(FLOAT16, values), x, exact=False)
    assert (result != 0).tolist() == [[False, False], [False, True]]
