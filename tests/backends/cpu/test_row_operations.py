"""Operations in which each row stands alone, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from selfright.backends.interface import Draw
from selfright.ops import Clamp, Expert, Rope, Router
from selfright.ops.matrices import Dense
from tests.backends.cpu.support import (
    ISAS,
    REFERENCE,
    Case,
    apply,
    assert_batching_changes_no_bit,
    assert_close,
    assert_same_bits,
    ints,
    linear,
    matrix,
    normal,
    one_sequence,
    random_for,
    ready,
    vector,
    vector_of,
)

pytestmark = pytest.mark.parametrize("isa", ISAS)

ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]


def rope(turned, scale=1.0, axes=None):
    return Rope((1e4 ** (-np.arange(0, turned, 2) / turned)).astype(np.float32), scale, axes)


def turning(heads, head_dim, turned, interleaved):
    spec = rope(turned, 1.25)
    return Case(
        lambda ops, x: ops.rope(x, ops.rope_angles(spec), head_dim, interleaved),
        (heads * head_dim,),
    )


def mixture(
    count, router, width=19, hidden=13, bias=False, clamp=None, weighing=(), gated=True, **more
):
    experts = [
        Expert(
            *(linear(hidden, width, seed=2 * i + j, bias=bias) for j in (0, 1)),
            linear(width, hidden, seed=i, bias=bias),
        )
        for i in range(count)
    ]
    experts = experts if gated else [replace(expert, gate=None) for expert in experts]
    return Case(
        lambda ops, x, logits: ops.experts(x, logits, router, experts, "silu", clamp, *weighing),
        (width, count),
        **more,
    )


def tie_the_logits(x, logits):
    logits[:] = np.sign(logits)


def offset_the_mean(x):
    x += 30


def zero_a_row(x):
    x[3] = 0


def views(ops, x):
    """Every operand is a column range that starts off any alignment."""
    _, a, b, gate = ops.split(x, [3, 18, 18, 1])
    mixed = ops.add(
        ops.rms_norm(a, vector(6), 1e-6), ops.layer_norm(b, vector(18), vector(18), 1e-5)
    )
    mixed = ops.add(mixed, ops.gate(ops.rope(a, ops.rope_angles(rope(4)), 6), gate, "sigmoid"))
    mixed = ops.add(mixed, ops.linear(b, linear(18, 18), residual=a))
    return ops.split(ops.split(ops.add(mixed, ops.gate(a, b, "silu")), [1, 17])[1], [5, 12])[1]


def random_graph(seed):
    """Values are read again long after they are made, so a buffer reused too early shows."""

    def operate(ops, x):
        rng, values = random_for(seed), [x]
        for _ in range(30):
            a = values[rng.integers(len(values))]
            b = rng.choice(np.array([v for v in values if v.width == a.width], object))
            width, kind = int(rng.choice([8, 16, 40])), rng.integers(5)
            if kind == 0:
                values += ops.linears(a, [linear(width, a.width), linear(8, a.width, seed=1)])
            elif kind == 1 and a.width > 8:
                values += ops.split(a, [8, a.width - 8])
            elif kind == 2:
                values.append(ops.linear(a, linear(a.width, a.width), "gelu", b))
            elif kind == 3:
                values.append(ops.gate(a, b, "sigmoid"))
            else:
                values.append(ops.rms_norm(ops.add(a, b), vector(a.width), 1.0))
        total = ops.linear(x, linear(8, 16))
        for value in values[::3]:
            total = ops.linear(value, linear(8, value.width), residual=total)
        return total

    return Case(operate, (16,))


GROUPED = Router(4, "sigmoid", scale=2.5, bias=vector(12), groups=4, top_groups=2)
CASES = {
    "input": Case(lambda ops, x: x, (5,)),
    "views": Case(views, (40,)),
    **{f"graph-{seed}": random_graph(seed) for seed in range(4)},
    **{f"add-{n}": Case(lambda ops, a, b: ops.add(a, b), (n, n)) for n in (1, 16, 131)},
    **{
        f"gate-{name}-{n}": Case(lambda ops, x, g, name=name: ops.gate(x, g, name), (37, n))
        for name in ACTIVATIONS
        for n in (1, 37)
    },
    "gate-heads": Case(lambda ops, x, g: ops.gate(x, g, "sigmoid"), (57, 3)),
    "scale": Case(lambda ops, x: ops.scale(x, vector(1)), (37,)),
    "scale_by_position": Case(lambda ops, x: ops.scale_by_position(x, 0.3, 4, 1), (37,)),
    "clip": Case(lambda ops, x: ops.clip(x, vector_of([-0.5]), vector_of([1.25])), (37,)),
    "soft_cap": Case(lambda ops, x: ops.soft_cap(x, 1.5), (37,)),
    "spread_outputs": Case(lambda ops, x: ops.spread_outputs(ops.select_outputs(x)), (37,)),
    "look_up": Case(lambda ops: ops.look_up(matrix(9, 37), 1.5, 5), ()),
    "experts-factors": mixture(6, Router(3), weighing=[vector(6)]),
    "experts-weigh-inputs": mixture(6, Router(2, "sigmoid", False), weighing=[None, True]),
    **{
        f"rms_norm-{n}x{runs}": Case(
            lambda ops, x, n=n: ops.rms_norm(x, vector(n), 0.01), (n * runs,), edit=zero_a_row
        )
        for n, runs in [(1, 3), (7, 5), (16, 1), (33, 2), (961, 1)]
    },
    **{
        f"layer_norm-{n}": Case(
            lambda ops, x, n=n: ops.layer_norm(x, vector(n), vector(n, 1), 0.01),
            (n,),
            edit=offset_the_mean,
        )
        for n in (7, 16, 773)
    },
    **{
        f"rope-{heads}x{dim}-{turned}-{interleaved}": turning(heads, dim, turned, interleaved)
        for heads, dim, turned in [(1, 2, 2), (3, 64, 64), (2, 80, 20), (2, 45, 38)]
        for interleaved in (False, True)
    },
    **{
        f"embed-{dtype}": Case(
            lambda ops, dtype=dtype: ops.add(
                ops.embed(matrix(23, 37, Dense(dtype)), 1.5),
                ops.embed_positions(matrix(21, 37, Dense(dtype)), 2),
            ),
            (),
        )
        for dtype in ("float32", "float16", "bfloat16")
    },
    **{
        f"linear-{name}": Case(
            lambda ops, x, r, name=name: ops.linear(x, linear(35, 21, bias=True), name, r), (21, 35)
        )
        for name in [None, *ACTIVATIONS]
    },
    **{
        f"gated_linear-{name}-{n}": Case(
            lambda ops, x, name=name, n=n: ops.gated_linear(
                x, linear(n, 21, bias=True), linear(n, 21, seed=1, bias=n > 9), name
            ),
            (21,),
        )
        for name, n in zip(ACTIVATIONS, (97, 33, 5, 64, 40, 16), strict=True)
    },
    **{
        f"linears-{i}": Case(
            lambda ops, x, i=i: ops.linears(
                x, [linear(35, 21, bias=True), linear(1, 21), linear(70, 21, Dense("float16"))]
            )[i],
            (21,),
        )
        for i in range(3)
    },
    "head_linear": Case(
        lambda ops, x: ops.head_linear(x, [matrix(35, 9, seed=i) for i in range(3)]), (27,)
    ),
    "experts": mixture(7, Router(3), lengths=(1, 70)),
    "experts-many-rows": mixture(2, Router(1), 3, 2, lengths=(530,)),
    "experts-biases": mixture(5, Router(2), bias=True),
    "experts-clamped": mixture(5, Router(2), hidden=37, bias=True, clamp=Clamp(1.5, 1.702)),
    "experts-ungated": mixture(5, Router(2), bias=True, gated=False),
    "rms_norm-runs": Case(lambda ops, x: ops.rms_norm(x, vector(57), 1e-5, 19), (114,)),
    "experts-one": mixture(1, Router(1)),
    "experts-all": mixture(3, Router(3, normalize=False), width=33, hidden=70),
    "experts-sigmoid": mixture(5, Router(2, "sigmoid", normalize=False, scale=0.5)),
    "experts-softmax-bias": mixture(5, Router(2, bias=vector(5))),
    "experts-grouped": mixture(12, GROUPED),
    "experts-below-zero": mixture(12, replace(GROUPED, bias=vector_of(normal(12) - 9))),
    "experts-ties": mixture(9, Router(4), edit=tie_the_logits),
    "experts-tied-groups": mixture(12, replace(GROUPED, bias=None), edit=tie_the_logits),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(isa, name):
    assert_close(CASES[name].run(isa), CASES[name].expected)


@pytest.mark.parametrize("name", CASES)
def test_batching_changes_no_bit(isa, name):
    assert_batching_changes_no_bit(CASES[name], isa)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_from_tiny_to_huge_inputs(isa, name):
    sizes = np.concatenate([[0, 1e-30, 1e-8], np.linspace(0.01, 110, 700), [1e4, 1e13, 1e30]])
    x = np.stack([sizes, -sizes]).astype(np.float32)

    def forward(ops):
        return ops.gate(ops.input("x", len(sizes)), ops.input("y", len(sizes)), name)

    inputs = np.ones_like(x), x
    actual, expected = apply(isa, forward, *inputs), apply(REFERENCE, forward, *inputs)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("linear-", "gated", "experts"))]
)
def test_a_nan_reaches_its_own_row_and_no_other(isa, name):
    """The sampler can only fail the right request if no operation hides or spreads a NaN."""

    def poison(*inputs):
        for values in inputs[: 1 + name.startswith("experts")]:
            values[4, 0] = np.nan

    case = replace(CASES[name], edit=None)
    healthy, poisoned = case.run(isa), replace(case, edit=poison).run(isa)
    assert np.isnan(poisoned[4]).all()
    assert_same_bits(np.delete(poisoned, 4, 0), np.delete(healthy, 4, 0))


def results(isa, forward, batch):
    programs = [ready(name, forward, len(batch.tokens)) for name in (isa, REFERENCE)]
    for program in programs:
        program.run(batch)
    return [program.result().copy() for program in programs]


@pytest.mark.parametrize("axes", [None, ints(0, 1, 2, 2, 1, 0, 1, 1, 2)])
def test_rope_angles_follow_each_axis_to_far_positions(isa, axes):
    batch = one_sequence(rows=5)
    batch.rope_positions = random_for(0).integers(0, 1_000_000, (3, 5), np.int32)
    spec = rope(18, 0.7, axes)
    assert_close(*results(isa, lambda ops: ops.rope_angles(spec), batch), 1e-6)


def test_supplied_embeddings_replace_their_rows_unscaled(isa):
    batch = one_sequence(rows=6)
    batch.embedded_rows, batch.embeddings = ints(4, 1), normal(2, 37)
    actual, expected = results(isa, lambda ops: ops.embed(matrix(23, 37), 3.0), batch)
    assert_close(actual, expected)
    assert_same_bits(actual[[4, 1]], batch.embeddings)


@pytest.mark.parametrize("outputs", [(5, 0, 5, 2), ()])
def test_spread_outputs_leaves_zeros_in_the_other_rows(isa, outputs):
    batch = one_sequence(x := normal(6, 20))
    batch.outputs = ints(*outputs)

    def forward(ops):
        return ops.spread_outputs(ops.select_outputs(ops.input("x", 20)))

    for actual in results(isa, forward, batch):
        np.testing.assert_array_equal(actual, np.where(np.isin(range(6), outputs)[:, None], x, 0))


@pytest.mark.parametrize("outputs", [(5, 0, 5, 2), ()])
def test_select_outputs_keeps_the_rows_asked_for(isa, outputs):
    batch, weights = one_sequence(normal(6, 20)), linear(33, 17)
    batch.outputs = ints(*outputs)

    def forward(ops):
        return ops.linear(ops.select_outputs(ops.split(ops.input("x", 20), [3, 17])[1]), weights)

    expected = batch.inputs["x"][batch.outputs, 3:] @ weights.matrix.decode().T
    for actual in results(isa, forward, batch):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_merge_rows_joins_neighbours_even_of_a_view(isa):
    x, weights = normal(12, 9), linear(5, 28)

    def forward(ops):
        return ops.linear(ops.merge_rows(ops.split(ops.input("x", 9), [2, 7])[1], 4), weights)

    for actual in results(isa, forward, one_sequence(x)):
        assert_close(actual, x[:, 2:].reshape(3, 28) @ weights.matrix.decode().T)


def test_clamped_experts_compute_their_stated_formula(isa):
    gate, up, down = (linear(9, 9, seed=i, bias=True) for i in range(3))
    x = 2 * normal(6, 9)

    def forward(ops):
        experts = [Expert(gate, up, down)]
        inputs = ops.input("x", 9), ops.input("y", 1)
        return ops.experts(*inputs, Router(1), experts, "silu", Clamp(1.5, 1.702))

    def through(layer, values):
        return values @ layer.matrix.decode().T + layer.bias.read()

    g = np.minimum(through(gate, x), 1.5)
    hidden = (np.clip(through(up, x), -1.5, 1.5) + 1) * g / (1 + np.exp(-1.702 * g))
    assert_close(apply(isa, forward, x, x[:, :1]), through(down, hidden))


def test_a_pass_returns_several_named_outputs_and_draws_from_the_first(isa):
    batch, head = one_sequence(normal(6, 9), normal(6, 9, seed=1)), linear(9, 9)
    batch.outputs = ints(4, 1)

    def forward(ops):
        hidden = ops.add(ops.input("x", 9), ops.input("y", 9))
        # Later values of the same shape must not take its room.
        later = ops.linear(ops.linear(ops.linear(hidden, head), head), head)
        return {"logits": ops.select_outputs(later), "hidden": hidden}

    hidden, weights = batch.inputs["x"] + batch.inputs["y"], head.matrix.decode().T
    logits = hidden[batch.outputs] @ weights @ weights @ weights
    for program in (ready(name, forward, 6) for name in (isa, REFERENCE)):
        program.run(batch)
        assert_same_bits(program.result("hidden"), hidden)
        assert_close(program.result("logits"), logits)
        assert_close(program.result(), logits)
        assert program.sample([Draw(1, 9)])[0].token == logits[1].argmax()
        with pytest.raises(ValueError, match="no output 'draft'"):
            program.result("draft")
