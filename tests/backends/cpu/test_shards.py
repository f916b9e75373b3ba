"""One rank's share of an operation, and its exchanges with the others."""

import numpy as np
import pytest

from selfright.ops import Expert, Router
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
    ready,
)

pytestmark = pytest.mark.parametrize("isa", dict.fromkeys([*ISAS, REFERENCE]))


def test_a_tables_shards_add_up_to_the_whole(isa):
    table, batch = matrix(70, 9), one_sequence(rows=7)
    batch.tokens = ints(0, 32, 33, 69, 50, 1, 40)
    batch.embedded_rows, batch.embeddings = ints(4, 5), normal(2, 9)
    whole = 2 * table.decode()[batch.tokens]
    whole[4:6] = batch.embeddings
    for first, stop, rows in [(0, 33, [0, 1, 4, 5]), (33, 70, [2, 3, 6])]:
        shard = table.slice(first, stop)
        program = ready(isa, lambda ops, s=shard, first=first: ops.embed(s, 2.0, first), 7)
        program.run(batch)
        np.testing.assert_array_equal(program.result()[rows], whole[rows])
        assert not np.delete(program.result(), rows, 0).any()


def test_the_ranks_experts_add_up_to_the_whole(isa):
    experts = [
        Expert(linear(5, 9, seed=i), linear(5, 9), linear(9, 5, seed=i, bias=True))
        for i in range(5)
    ]

    def holding(*here):
        own = [expert if index in here else None for index, expert in enumerate(experts)]
        return Case(
            lambda ops, x, logits: ops.experts(x, logits, Router(2), own, "silu"), (9, 5), (2, 9)
        )

    shares = [holding(1, 3), holding(0, 2, 4)]
    assert_close(sum(share.run(isa) for share in shares), holding(*range(5)).expected)
    assert not holding().run(isa).any()
    assert_batching_changes_no_bit(shares[0], isa, (4, 5))


class Peer:
    """Stands for one other rank, whose values are twice ours. It takes arrays or tensors."""

    sent = None

    def all_reduce(self, x, out):
        out[:] = 3 * x

    def all_gather(self, x, out, widths):
        out[:, : widths[0]] = x
        out[:, widths[0] :] = 2 * x[:, : widths[1]]

    def send(self, x):
        self.sent = 1 * x

    def receive(self, out):
        out[:] = self.sent + 1


def exchanging(ops):
    x = ops.send(ops.split(ops.input("x", 7), [2, 5])[1])
    x = ops.all_reduce(ops.add(x, ops.receive(5)))
    return ops.all_gather(ops.select_outputs(x), [5, 3])


@pytest.mark.parametrize("outputs", [(3, 0), ()])
def test_exchanges_see_the_right_rows_and_columns(isa, outputs):
    batch = one_sequence(normal(4, 7))
    batch.outputs = ints(*outputs)
    program = ready(isa, exchanging, 4, group=Peer())
    program.run(batch)
    x = batch.inputs["x"][batch.outputs, 2:]
    summed = 3 * (x + (x + 1))
    assert_same_bits(program.result(), np.concatenate([summed, 2 * summed[:, :3]], 1))


def test_a_lost_peers_error_reaches_the_caller_whole(isa):
    class Lost(Peer):
        def all_reduce(self, x, out):
            raise TimeoutError("rank 1 is silent")

    with pytest.raises(TimeoutError, match="rank 1 is silent"):
        apply(isa, exchanging, normal(2, 7), group=Lost())
    with pytest.raises(ValueError, match="no group"):
        apply(isa, exchanging, normal(2, 7))
