"""Operations on one row at a time. PyTorch's own sums would change their order with the batch."""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import activate


@triton.jit
def norm(x, stride, weight, bias, out, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A layer norm if there is a bias, else an RMS norm. The grid is (rows, runs of SIZE)."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i = tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + run * SIZE + i, i < SIZE, 0.0)
    if bias is not None:
        values = tl.where(i < SIZE, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    values *= tl.load(weight + i, i < SIZE, 0.0)
    if bias is not None:
        values += tl.load(bias + i, i < SIZE, 0.0)
    tl.store(out + (row * tl.num_programs(1) + run) * SIZE + i, values, i < SIZE)


@triton.jit
def gate(
    x, stride, gates, gate_stride, out,
    WIDTH: tl.constexpr, ONE_GATE: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factor = tl.load(gates + row * gate_stride + i * (1 - ONE_GATE), i < WIDTH, 0.0)
    values = tl.load(x + row * stride + i, i < WIDTH, 0.0)
    tl.store(out + row * WIDTH + i, values * activate(factor, ACTIVATION), i < WIDTH)


@triton.jit
def rope(
    x, stride, angles, angle_stride, out,
    WIDTH: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d = i % DIM
    if INTERLEAVED:
        leads, pair, distance = d % 2 == 0, d // 2, 1
    else:
        leads, pair, distance = d < HALF, d % HALF, HALF
    turned = (i < WIDTH) & (d < 2 * HALF)
    own = tl.load(x + row * stride + i, i < WIDTH, 0.0)
    other = tl.load(x + row * stride + tl.where(leads, i + distance, i - distance), turned, 0.0)
    cos = tl.load(angles + row * angle_stride + pair, turned, 1.0)
    sin = tl.load(angles + row * angle_stride + HALF + pair, turned, 0.0)
    tl.store(out + row * WIDTH + i, own * cos + tl.where(leads, -other, other) * sin, i < WIDTH)
