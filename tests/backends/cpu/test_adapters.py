"""Low-rank updates, many in one batch."""

from dataclasses import replace

import numpy as np
import pytest

from selfright.ops import Expert, Router
from selfright.ops.matrices import Affine, Dense, LowRank
from tests.backends.cpu.support import (
    FLOAT32,
    ISAS,
    REFERENCE,
    Case,
    assert_batching_changes_no_bit,
    assert_close,
    assert_same_bits,
    backend_for,
    ints,
    linear,
    matrix,
    normal,
    one_sequence,
    product,
    times,
)

BOTH = pytest.mark.parametrize("isa", dict.fromkeys([*ISAS, REFERENCE]))
NATIVE = pytest.mark.parametrize("isa", ISAS)


def update(weights, rank, seed=0):
    down, up = normal(rank, weights.inputs, seed=seed), normal(weights.outputs, rank, seed=seed)
    return LowRank(down / np.float32(weights.inputs**0.5), up / np.float32(rank**0.5))


def adapted(format, lengths=(2, 1, 9, 3, 14), slots=(1, -1, 0, 2, 1), inner=35):
    """Every operation that takes an adapter. Adapters differ in rank and in what they change."""
    shapes = [(21, 21), (5, 21), (inner, 21), (inner, 21), (21, inner), (33, 21)]
    layers = q, k, gate, up, down, head = [
        linear(*shape, format, seed, bias=seed % 2) for seed, shape in enumerate(shapes)
    ]

    def operate(ops, x):
        x, gates = ops.linears(x, [q, k])
        x = ops.gate(x, ops.split(gates, [4, 1])[1], "sigmoid")
        x = ops.linear(ops.gated_linear(x, gate, up, "silu"), down, "gelu", x)
        return ops.linear(ops.select_outputs(x), head)

    adapters = [
        {layer.matrix: update(layer.matrix, rank, seed) for seed, layer in enumerate(changed)}
        for rank, changed in [(1, layers), (19, layers), (8, [k, up, head])]
    ]
    return Case(operate, (21,), lengths, {"adapters": adapters}, slots=slots)


CASES = {
    "float32": adapted(FLOAT32),
    "bfloat16": adapted(Dense("bfloat16")),
    "affine": adapted(Affine(4, 16)),
    "many-rows": adapted(FLOAT32, (200, 30, 100), (1, -1, 1)),
    "many-panels": adapted(FLOAT32, inner=430),
}


@NATIVE
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(isa, name):
    assert_close(CASES[name].run(isa), CASES[name].expected)


@NATIVE
@pytest.mark.parametrize("name", CASES)
def test_a_mixed_batch_gives_each_sequence_the_bits_that_it_gets_alone(isa, name):
    case = CASES[name]
    assert_batching_changes_no_bit(case, isa, (1, 2, 70, 5), exact=False)
    base = np.repeat(case.slots, case.lengths) < 0
    mixed = case.run(isa, exact=False)
    plain = replace(case, slots=()).run(isa, exact=False, adapters=())
    assert_same_bits(mixed[base], plain[base])
    assert (mixed[~base] != plain[~base]).any(axis=1).all()


@BOTH
def test_an_update_takes_the_natural_input_order_and_follows_selected_rows(isa):
    weights, x = matrix(9, 40, Affine(4, 16), reorder=True), normal(5, 40)
    down, up = change = update(weights, 3)
    layer = replace(linear(9, 40), matrix=weights)
    backend = backend_for(isa)
    program = backend.record(
        lambda ops: ops.linear(ops.select_outputs(ops.input("x", 40)), layer), 5, 5
    )
    backend.load()
    backend.set_adapter(3, {weights: change}.get)
    batch = replace(one_sequence(x), row_starts=ints(0, 2, 5), computed=ints(0, 0))
    batch.outputs, batch.adapters = ints(4, 0, 2), ints(-1, 3)
    program.run(batch)
    expected = x @ weights.decode().T
    expected[2:] += x[2:] @ down.T @ up.T
    assert_close(program.result(), expected[batch.outputs])


@BOTH
def test_a_slot_is_replaced_whole_or_not_at_all(isa):
    first, second, x = linear(8, 8), linear(8, 8, seed=1), normal(3, 8)
    backend = backend_for(isa)
    program = backend.record(
        lambda ops: ops.linear(ops.linear(ops.input("x", 8), first), second), 3, 3
    )
    backend.load()

    def run(slot):
        program.run(replace(one_sequence(x), adapters=ints(slot)))
        return program.result().copy()

    backend.set_adapter(0, lambda weights: update(weights, 2))
    before = run(0)
    misfit = {first.matrix: update(first.matrix, 4), second.matrix: update(matrix(9, 8), 4)}
    with pytest.raises(ValueError, match="matrix"):
        backend.set_adapter(0, misfit.get)
    assert_same_bits(run(0), before)
    assert (before != run(-1)).all()
    backend.set_adapter(0, lambda weights: None)
    assert_same_bits(run(0), run(-1))
    for slots in (ints(-2), ints(0, 0)):
        with pytest.raises(ValueError, match="adapter"):
            program.run(replace(one_sequence(x), adapters=slots))


@BOTH
def test_tables_heads_and_experts_take_no_adapter(isa):
    asked, plain, expert = [], linear(2, 8), Expert(*(linear(8, 8, seed=i) for i in range(3)))

    def forward(ops):
        x = ops.head_linear(ops.embed(matrix(23, 8)), [matrix(4, 4)] * 2)
        return ops.experts(x, ops.linear(x, plain), Router(1), [expert] * 2, "silu")

    backend = backend_for(isa)
    backend.record(forward, 1, 1)
    backend.load()
    backend.set_adapter(0, asked.append)
    assert asked == [plain.matrix]


@pytest.mark.parametrize("isa", ISAS)
def test_an_update_to_quantised_weights_is_not_quantised(isa):
    if isa == "cuda":
        pytest.skip("--quantization is refused on a GPU")
    weights, x = matrix(33, 70), normal(4, 70)
    down, up = change = update(weights, 5)
    backend = backend_for(isa, quantization="int4", exact=False)
    program = backend.record(times(weights), 4, 4)
    backend.load()
    backend.set_adapter(0, {weights: change}.get)
    program.run(replace(one_sequence(x), adapters=ints(0)))
    base = product(isa, weights, x, quantization="int4", exact=False)
    assert_close(program.result(), base + x @ down.T @ up.T)
