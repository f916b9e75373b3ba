"""Each Triton kernel against its plain operation.

The interpreter is slow, so these are the cases of tests/backends/cpu that reach each branch of a
kernel. On a GPU, scripts/check_gpu.py runs all the others too.
"""

from dataclasses import replace

import numpy as np
import pytest

from selfright.ops.matrices import NVFP4, Affine, Coded, Dense, Fp8
from tests.backends.cpu import (
    rounding,
    test_adapters,
    test_row_operations,
    test_sampler,
    test_sequence_operations,
    test_shards,
)
from tests.backends.cpu.support import (
    assert_close,
    assert_same_bits,
    matrix,
    normal,
    product,
    stored,
)
from tests.backends.cpu.test_sequence_operations import LENGTHS, attention
from tests.support.wide import WIDE, fewer

# The interpreter computes the lanes that a mask then drops, and NumPy warns of them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = {**test_row_operations.CASES, **test_sequence_operations.CASES, **test_adapters.CASES}
CHOSEN = """
    views embed-float16 gate-gelu_tanh-37 gate-relu-1 rope-2x45-38-True linear-gelu
    gated_linear-silu-97 head_linear experts-softmax-bias experts-tied-groups experts-below-zero
    odd-head-float32 odd-head-int8 many-to-one-float16 window-5-float32 latent-int8 dense-odd
    experts-biases experts-clamped conv-37-4 delta-extreme-gates affine
    look_up scale scale_by_position soft_cap spread_outputs experts-factors
    experts-ungated gate-relu2-1 gate-heads
""".split()  # noqa: SIM905
FORMATS = [
    Dense("float16"),
    Dense("bfloat16"),
    Fp8(128),
    Affine(4, 16),
    Affine(4, 64),
    Affine(8, 48),
    NVFP4,
    Coded((8, -8, 25, -25, 43, -43), 32, "int8", 64),
]


@pytest.mark.parametrize("name", CHOSEN)
def test_matches_the_reference(name):
    case = CASES[name]
    if case.lengths == LENGTHS and not WIDE:
        case = replace(case, lengths=(1, 35))  # still several pages, tiles and blocks
    assert_close(case.run("cuda"), case.expected, 2e-5)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_weight_formats(format):
    weights, x = matrix(33, 151, format, reorder=format == Affine(4, 16)), normal(3, 151)
    decoded = (weights if format == NVFP4 else weights.uncoded()).decode()
    np.testing.assert_array_equal(stored("cuda", weights), decoded)
    assert_close(product("cuda", weights, x), x @ decoded.T)
    narrow = np.float16 if format == Dense("float16") else rounding.to_bfloat16
    expected = narrow(x).astype(np.float64) @ narrow(decoded).T
    assert_close(product("cuda", weights, x, exact=False), expected)


@pytest.mark.wide
def test_lanes_in_one_program_give_the_bits_of_lanes_apart(monkeypatch):
    case = attention(1, 1, 16, 280, (2, 330), options={"cache_dtype": "float16"})
    apart = case.run("cuda", chunks=(1, 299), exact=False)
    assert_close(apart, case.expected, 5e-3)
    monkeypatch.setattr("selfright.backends.cuda.attention.ENOUGH_PROGRAMS", 1)
    assert_same_bits(case.run("cuda", exact=False), apart)


def test_stale_pages_and_saved_states():
    test_sequence_operations.test_nans_left_in_a_reused_page_reach_nobody("cuda", "latent", "int8")
    test_sequence_operations.test_a_sequence_goes_on_from_the_state_saved_after_any_row(
        "cuda", "conv-37-4"
    )


@pytest.mark.parametrize(("name", "dtype"), [("grouped", "float16"), ("latent", "int8")])
def test_a_nan_reaches_no_earlier_row(name, dtype):
    test_sequence_operations.test_a_nan_reaches_no_earlier_row("cuda", name, dtype, rows=(19, 1))


def test_shards_and_adapter_slots():
    test_shards.test_a_tables_shards_add_up_to_the_whole("cuda")
    test_shards.test_exchanges_see_the_right_rows_and_columns("cuda", (3, 0))
    test_shards.test_the_ranks_experts_add_up_to_the_whole("cuda")
    test_adapters.test_a_slot_is_replaced_whole_or_not_at_all("cuda")


def test_named_outputs():
    test_row_operations.test_a_pass_returns_several_named_outputs_and_draws_from_the_first("cuda")


@pytest.mark.parametrize(("width", "count"), [(33, 40), (4099, 12)])
def test_any_mix_of_sampling_rules(width, count):
    test_sampler.test_any_mix_of_rules_matches_the_reference("cuda", width, fewer(count))


@pytest.mark.wide
def test_sampler_at_its_edges():
    test_sampler.test_no_rule_hides_a_non_finite_logit("cuda", 37)
    test_sampler.test_it_says_when_nothing_is_allowed("cuda", 1.0)
    test_sampler.test_extreme_but_valid_settings_still_give_a_token("cuda")
    test_sampler.test_each_token_takes_its_share_of_the_uniforms_in_id_order("cuda", "top_p")
