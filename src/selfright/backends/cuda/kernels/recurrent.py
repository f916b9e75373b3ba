"""Layers that carry a state from token to token. Prefill and decode run the same recurrence."""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import begin


@triton.jit
def causal_conv(
    x, stride, weight, out, tails, slots, sequence_of, row_starts, state_in, state_out,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`tails` is a copy of each sequence's slot, since a row may overwrite what others read."""
    begin()
    row = tl.program_id(0).to(tl.int64)
    sequence = tl.load(sequence_of + row)
    if sequence < 0:
        return
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    done = row - tl.load(row_starts + sequence)
    resumed = tl.load(state_in + sequence) >= 0
    slot = tl.load(state_out + row).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        fresh = done + tap >= TAPS - 1
        kept = tails + (sequence * (TAPS - 1) + done + tap) * WIDTH + column
        values = tl.load(x + (row - (TAPS - 1) + tap) * stride + column, inside & fresh, 0.0)
        values += tl.load(kept, inside & resumed & (done + tap < TAPS - 1), 0.0)
        total += values * tl.load(weight + column * TAPS + tap, inside, 0.0)
        if tap > 0:
            to = slots + (slot * (TAPS - 1) + tap - 1) * WIDTH + column
            tl.store(to, values, inside & (slot >= 0))
    tl.store(out + row * WIDTH + column, total * tl.sigmoid(total), inside)


@triton.jit
def _unit_length(head, present):
    values = tl.load(head, present, 0.0)
    return values * tl.rsqrt(tl.sum(values * values) + 1e-6)


@triton.jit
def gated_delta(
    q, q_stride, k, k_stride, v, v_stride, a, a_stride, b, b_stride, a_log, dt_bias, out, slots,
    row_starts, state_in, state_out, q_scale,
    SHARE: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The grid is (sequences, value heads, blocks of DIM). The state stays in registers."""
    begin()
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = (i < KEY_DIM)[:, None] & (j < DIM)[None, :]
    in_slot = slots + (head * KEY_DIM + i[:, None]) * DIM + j[None, :]
    slot_floats = heads.to(tl.int64) * KEY_DIM * DIM
    source = tl.load(state_in + sequence)
    state = tl.load(in_slot + source * slot_floats, inside & (source >= 0), 0.0)
    speed, shift = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    key_columns = head // SHARE * KEY_DIM + i

    for row in range(tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)):
        query = _unit_length(q + row * q_stride + key_columns, i < KEY_DIM) * q_scale
        key = _unit_length(k + row * k_stride + key_columns, i < KEY_DIM)
        value = tl.load(v + row * v_stride + head * DIM + j, j < DIM, 0.0)
        rate = tl.load(a + row * a_stride + head) + shift
        softplus = tl.where(rate > 20, rate, tl.log(1 + tl.exp(rate)))
        state *= tl.exp(-speed * softplus)
        beta = tl.sigmoid(tl.load(b + row * b_stride + head))
        state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
        tl.store(out + (row * heads + head) * DIM + j, tl.sum(state * query[:, None], 0), j < DIM)
        target = tl.load(state_out + row)
        tl.store(in_slot + target * slot_floats, state, inside & (target >= 0))
