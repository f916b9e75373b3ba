"""What lies between a layer's projections and its attention: norms, rope and the cache's writes."""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import begin, store, store_in_cache


@triton.jit
def _read_heads(
    row, head, weight, eps, angles,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """[heads, BLOCK_D] of one row, with an RMS norm if there is a weight, and rope if angles."""
    d = tl.arange(0, BLOCK_D)[None, :]
    starts, present = row + head[:, None] * DIM, (head < HEADS)[:, None]
    own = tl.load(starts + d, present & (d < DIM), 0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own = own * factor * tl.load(weight + d, d < DIM, 0.0)
    if angles is not None:
        if INTERLEAVED:
            leads, pair, partner = d % 2 == 0, d // 2, d ^ 1
        else:
            leads, pair, partner = d < HALF, d % HALF, (d + HALF) % (2 * HALF)
        turned = d < 2 * HALF
        other = tl.load(starts + partner, present & turned, 0.0)
        if weight is not None:
            other = other * factor * tl.load(weight + partner, turned, 0.0)
        cos, sin = tl.load(angles + pair, turned, 1.0), tl.load(angles + HALF + pair, turned, 0.0)
        own = own * cos + tl.where(leads, -other, other) * sin
    return own


@triton.jit
def _cache_heads(cache, scales, place, head, values, HEADS: tl.constexpr, DIM: tl.constexpr):
    """A row that only pads the batch has the place -1."""
    d = tl.arange(0, values.shape[1])[None, :]
    entry, present = place * HEADS + head, (head < HEADS) & (place >= 0)
    if scales is not None:
        # A maximum would drop a NaN; the sum passes it on to the scale.
        scale = tl.div_rn(tl.max(tl.abs(values), 1), 127.0) + tl.sum(values * 0.0, 1)
        tl.store(scales + entry, scale, present)
        values = tl.where(scale[:, None] > 0, tl.div_rn(values, scale[:, None]), 0.0)
        values = (values + 12582912.0) - 12582912.0  # 1.5 * 2^23 rounds to nearest even
    store_in_cache(cache + entry[:, None] * DIM + d, values, present[:, None] & (d < DIM))


@triton.jit
def place_heads(
    q, q_stride, q_weight, q_eps, k, k_stride, k_weight, k_eps, v, v_stride, angles, angle_stride,
    places, queries, key_cache, key_scales, value_cache, value_scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Normalises and turns q into `queries` and k into its cache, and writes v to its own.

    Any of the three may be None. The grid is (rows, blocks of heads).
    """
    begin()
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK_H
    head = first + tl.arange(0, BLOCK_H)
    if angles is not None:
        angles += row * angle_stride
    if q is not None:
        turned = _read_heads(
            q + row * q_stride,
            head,
            q_weight,
            q_eps,
            angles,
            HEADS,
            DIM,
            HALF,
            INTERLEAVED,
            BLOCK_D,
        )
        d = tl.arange(0, BLOCK_D)[None, :]
        inside = (head < HEADS)[:, None] & (d < DIM)
        store(queries + (row * HEADS + head[:, None]) * DIM + d, turned, inside)
    if k is not None and first < KV_HEADS:
        place = tl.load(places + row).to(tl.int64)
        keys = _read_heads(
            k + row * k_stride, head, k_weight, k_eps, angles,
            KV_HEADS, DIM, HALF, INTERLEAVED, BLOCK_D,
        )  # fmt: skip
        _cache_heads(key_cache, key_scales, place, head, keys, KV_HEADS, DIM)
        if v is not None:
            values = _read_heads(
                v + row * v_stride, head, None, 0.0, None, KV_HEADS, DIM, 0, False, BLOCK_D
            )
            _cache_heads(value_cache, value_scales, place, head, values, KV_HEADS, DIM)


@triton.jit(do_not_specialize=["rows"])
def rope_angles(
    positions, rows, frequencies, axes, scale, out, HALF: tl.constexpr, BLOCK: tl.constexpr
):
    """`positions` is [3, rows], and the grid is (rows,)."""
    begin()
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position = tl.load(positions + tl.load(axes + i, i < HALF, 0) * rows + row)
    angle = position.to(tl.float32) * tl.load(frequencies + i, i < HALF, 0.0)
    tl.store(out + row * 2 * HALF + i, tl.cos(angle) * scale, i < HALF)
    tl.store(out + row * 2 * HALF + HALF + i, tl.sin(angle) * scale, i < HALF)
