"""Matrix products and embeddings, from weights that stay at their own width: see weights.Stack."""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import activate, dot


@triton.jit
def _weights(
    values, scales, offsets, n, present, start,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Stored columns [start, start + BLOCK_K) of the stack's rows `n`, and zeros past the edges."""
    k = start + tl.arange(0, BLOCK_K)
    inside = present[:, None] & (k < INPUTS)[None, :]
    if KIND == "affine4":
        BYTES: tl.constexpr = (INPUTS + 1) // 2
        j = tl.multiple_of(start // 2, BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
        pairs = tl.load(
            values + n[:, None] * BYTES + j[None, :], present[:, None] & (j < BYTES)[None, :], 0
        )
        tile = tl.interleave(pairs & 15, pairs >> 4)
    else:
        tile = tl.load(values + n[:, None] * INPUTS + k[None, :], inside, 0)
    if KIND == "fp8":
        # sm_80 has no FP8 type. An e4m3 byte, in a float16's place, reads as 1/256 of its value.
        bits = tile.to(tl.uint16)
        halves = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        tile = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    if KIND != "dense":
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        if GROUPS == 1 or GROUP % BLOCK_K == 0:
            at = n[:, None] * GROUPS + start // GROUP
            wanted = present[:, None]
        else:
            at = n[:, None] * GROUPS + (k // GROUP)[None, :]
            wanted = inside
        tile = tile.to(tl.float32) * tl.load(scales + at, wanted, 0.0)
        if offsets is not None:
            tile += tl.load(offsets + at, wanted, 0.0)
    return tile


@triton.jit(do_not_specialize=["rows"])
def product(
    x, x_stride, out, out_stride, rows, values, scales, offsets, order,
    bias, added, factor, residual, residual_stride, places, tile_matrices,
    SHARE: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr,
    GROUP: tl.constexpr, PRECISION: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out = activation(x @ matrix.T + bias + added) * factor + residual. Each extra may be None.

    The grid is (tiles of rows, tiles of outputs, heads), and head h has matrix h of the stack.
    With `places` (see experts.gather), a tile has its own matrix and rows; row r of the result is
    then made from row r // SHARE of x.
    """
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    if places is None:
        matrix = tl.program_id(2)
        live = m < rows
    else:
        matrix = tl.load(tile_matrices + tl.program_id(0))
        m = tl.load(places + m)
        live = m >= 0
    if matrix < 0:
        return
    m = m.to(tl.int64)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    stacked = matrix.to(tl.int64) * OUTPUTS + n
    x_rows = x + m // SHARE * x_stride + tl.program_id(2) * INPUTS

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        wanted = live[:, None] & (k < INPUTS)[None, :]
        if order is not None:
            k = tl.load(order + matrix * INPUTS + k, k < INPUTS, 0)
        inputs = tl.load(x_rows + k[None, :], wanted, 0.0)
        tile = _weights(
            values, scales, offsets, stacked, n < OUTPUTS, start, INPUTS, KIND, GROUP, BLOCK_K
        )
        total = dot(inputs, tl.trans(tile), total, PRECISION)

    inside = live[:, None] & (n < OUTPUTS)[None, :]
    at = m * out_stride + tl.program_id(2) * OUTPUTS + n[None, :]
    if bias is not None:
        total += tl.load(bias + n, n < OUTPUTS, 0.0)[None, :]
    if added is not None:
        total += tl.load(added + at, inside, 0.0)
    total = activate(total, ACTIVATION)
    if factor is not None:
        total *= tl.load(factor + at, inside, 0.0)
    if residual is not None:
        total += tl.load(residual + m * residual_stride + n[None, :], inside, 0.0)
    tl.store(out + at, total, inside)


@triton.jit(do_not_specialize=["rows"])
def embed(
    ids, offset, scale, out, rows, values, scales, offsets, order,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """table[ids + offset] * scale, or zeros for an id that this shard lacks."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.load(ids + m, m < rows, 0).to(tl.int64) + offset
    start = tl.program_id(1) * BLOCK_K
    here = (m < rows) & (n >= 0) & (n < OUTPUTS)
    tile = _weights(values, scales, offsets, n, here, start, INPUTS, KIND, GROUP, BLOCK_K)
    k = start + tl.arange(0, BLOCK_K)
    inside = (m < rows)[:, None] & (k < INPUTS)[None, :]
    if order is not None:
        k = tl.load(order + k, k < INPUTS, 0)
    tl.store(out + m[:, None] * INPUTS + k[None, :], tile.to(tl.float32) * scale, inside)
