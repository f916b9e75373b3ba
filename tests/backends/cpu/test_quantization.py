"""--quantization: the weights that it makes, and the integer products with them."""

from dataclasses import replace

import numpy as np
import pytest

from selfright.ops.matrices import NVFP4, Affine, Coded, Dense, Fp8
from tests.backends.cpu import rounding
from tests.backends.cpu.support import (
    FLOAT32,
    ISAS,
    assert_close,
    assert_panels_side_by_side_change_no_bit,
    assert_row_counts_change_no_bit,
    assert_same_bits,
    matrix,
    matrix_of,
    normal,
    product,
    stored,
)

pytestmark = [
    pytest.mark.parametrize("isa", ISAS),
    pytest.mark.parametrize("quantization", ["int8", "int4"]),
]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def check_product(isa, quantization, weights, x):
    """Against the weights as they were stored, which an embedding reads back."""
    kept = stored(isa, weights, quantization=quantization).astype(np.float64)
    order = weights.input_order() if weights.input_order else slice(None)
    paired = quantization == "int8" and isa in ("portable", "avx2", "avx512")
    block = 256 if quantization == "int8" and not paired else rounding.ROTATION
    top = 112 if (quantization, isa) == ("int4", "avx512bf16") else 127  # room for Winograd's sums
    rounded = rounding.to_bytes(rounding.rotate(x[:, order]), block, paired, top)
    expected = rounded @ rounding.rotate(kept[:, order]).T
    assert_close(product(isa, weights, x, quantization=quantization, exact=False), expected)


@pytest.mark.parametrize(
    "shape", [(1, 33, 64), (3, 70, 192), (13, 31, 1088), (270, 170, 2304)], ids=str
)
def test_products(isa, quantization, shape):
    rows, outputs, inputs = shape
    x = normal(rows, inputs)
    x[1:2, :64] = 0
    x[2:3, 5] = 1000
    check_product(isa, quantization, matrix(outputs, inputs, reorder=rows == 3), x)


def test_the_largest_integers_overflow_no_sum(isa, quantization):
    """Weights and activations are at their extremes once they have been rotated."""
    unrotate = rounding.rotate(np.eye(64, dtype=np.float32)).T
    pairs = np.array([[1, 1], [1, -1], [1, 0], [0, 1], [8, -7], [-7, 8]], np.float32)
    rows = np.tile(np.concatenate([pairs, -pairs]), 32) @ unrotate
    check_product(isa, quantization, matrix_of(FLOAT32, rows), rows)


@pytest.mark.parametrize("inputs", [1, 63, 65, 150])
def test_an_awkward_width_acts_as_if_padded_with_zeros(isa, quantization, inputs):
    weights, x = (
        matrix(33, inputs, Affine(8, 16) if quantization == "int4" else Fp8(8)),
        normal(7, inputs),
    )
    padding = [(0, 0), (0, -inputs % 64)]
    padded = matrix_of(FLOAT32, np.pad(weights.decode(), padding))
    assert_same_bits(
        product(isa, weights, x, quantization=quantization),
        product(isa, padded, np.pad(x, padding), quantization=quantization),
    )


def test_six_bit_codes_are_narrowed_from_their_exact_weights(isa, quantization):
    weights = matrix(33, 288, Coded(tuple(range(-32, 32)), 16, "int8", 256))
    floats = weights.decode()
    if quantization == "int4":
        floats = stored(isa, matrix_of(FLOAT32, floats), quantization="int4")
    np.testing.assert_array_equal(stored(isa, weights, quantization=quantization), floats)


def test_row_counts_and_threads_change_no_bit(isa, quantization):
    assert_row_counts_change_no_bit(isa, matrix(40, 300), quantization=quantization, exact=False)
    assert_panels_side_by_side_change_no_bit(isa, FLOAT32, quantization=quantization, exact=False)


@pytest.mark.parametrize("format", [FLOAT32, Dense("float16"), Dense("bfloat16"), Fp8(32)], ids=str)
def test_it_loses_less_than_rounding_to_the_nearest_level(isa, quantization, format):
    weights = matrix(40, 512, format)
    truth = weights.decode()
    group, top = (512, 127) if quantization == "int8" else (64, 7)
    groups = rounding.rotate(truth).reshape(-1, group)
    step = np.abs(groups).max(1, keepdims=True) / top
    plain = relative_error(np.rint(groups / step) * step, groups)
    assert (
        plain / 2 < relative_error(stored(isa, weights, quantization=quantization), truth) < plain
    )


def test_rows_of_zeros_and_of_any_size_survive(isa, quantization):
    truth = normal(6, 128) * np.array([0, 1e-5, 1e-3, 1, 1e2, 1e4], np.float32)[:, None]
    kept = stored(isa, matrix_of(FLOAT32, truth), quantization=quantization)
    assert not kept[0].any()
    assert max(map(relative_error, kept[1:], truth[1:])) < (
        0.01 if quantization == "int8" else 0.11
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nothing_non_finite_is_hidden(isa, quantization, bad):
    values, x = normal(3, 70), normal(2, 70)
    values[1, 69] = x[1, 3] = bad
    result = product(isa, matrix_of(FLOAT32, values), x, quantization=quantization)
    assert np.isfinite(result).tolist() == [[True, False, True], [False] * 3]


def test_min_bits_is_kept_and_narrow_integers_are_left_alone(isa, quantization):
    weights = matrix(9, 64)
    assert_same_bits(
        stored(isa, replace(weights, min_bits=8), quantization=quantization),
        stored(isa, weights, quantization="int8"),
    )
    for kept in (
        replace(weights, min_bits=None),
        matrix(9, 64, Affine(4, 32)),
        matrix(9, 64, NVFP4),
    ):
        np.testing.assert_array_equal(stored(isa, kept, quantization=quantization), kept.decode())
