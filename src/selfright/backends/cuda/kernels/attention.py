"""Paged, latent and dense attention.

A context is cut into spans by absolute position, and span s belongs to lane s % LANES. Each lane
yields its own maximum, sum and output, and these merge in lane order. So a small batch may give
each lane a program of its own, and get the bits that a large batch gets from one.
"""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import dot

SPAN = tl.constexpr(256)
LANES = tl.constexpr(8)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that two empty results can be merged


@triton.jit
def write_cache(x, stride, places, cache, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is (rows, heads). A row that only pads the batch has the place -1."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place = tl.load(places + row)
    if place < 0:
        return
    entry = place.to(tl.int64) * tl.num_programs(1) + head
    d = tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + head * WIDTH + d, d < WIDTH, 0.0)
    if scales is not None:
        # A maximum would drop a NaN; the sum passes it on to the scale.
        scale = tl.div_rn(tl.max(tl.abs(values)), 127.0) + tl.sum(values * 0.0)
        tl.store(scales + entry, scale)
        values = tl.where(scale > 0, tl.div_rn(values, scale), 0.0)
        values = (values + 12582912.0) - 12582912.0  # 1.5 * 2^23 rounds to nearest even
    elif cache.dtype.element_ty == tl.float16:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    tl.store(cache + entry * WIDTH + d, values.to(cache.dtype.element_ty), d < WIDTH)


@triton.jit
def _read(rows, present, scales, entries, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    d = tl.arange(0, BLOCK)[None, :]
    tile = tl.load(rows[:, None] + d, present[:, None] & (d < WIDTH), 0)
    if scales is not None:
        tile = tile.to(tl.float32) * tl.load(scales + entries, present, 0.0)[:, None]
    return tile


@triton.jit
def _move_nans_to_scores(scores, v):
    """A mask hides a later token's score. Its weight of zero would not cancel a NaN in `v`."""
    spoilt = tl.sum(v.to(tl.float32) * 0.0, 1)
    return scores + spoilt[None, :], tl.where(spoilt[:, None] == 0, v, 0.0).to(v.dtype)


@triton.jit
def _merge(peak, total, output, later_peak, later_total, later_output):
    """Exact if either side is empty."""
    new_peak = tl.maximum(peak, later_peak)
    ours, theirs = tl.exp(peak - new_peak), tl.exp(later_peak - new_peak)
    output = output * ours[:, None] + later_output * theirs[:, None]
    return new_peak, total * ours + later_total * theirs, output


@triton.jit(do_not_specialize=["sequences"])
def attend(
    q, q_stride, q_rope, q_rope_stride, keys, key_stride, key_scales,
    values, value_stride, value_scales, peaks, totals, outputs,
    row_starts, computed, pages, page_starts, sequences, scale,
    GROUP: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, KV heads, 1 or LANES), and the results are [rows, heads, 1 or LANES].

    A tile holds (token, query head) pairs of one sequence, whose first tile is
    row_starts[s] * GROUP // BLOCK_M + s. With no `values`, a key's first DIM columns serve, and
    ROPE more follow them. With no `pages`, each row sees all the rows of its sequence.
    """
    tile, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence = tl.zeros((), tl.int32)
    beyond = sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        begun = tl.load(row_starts + middle) * GROUP // BLOCK_M + middle <= tile
        sequence = tl.where(begun, middle, sequence)
        beyond = tl.where(begun, beyond, middle)
    first_row = tl.load(row_starts + sequence)
    length = tl.load(row_starts + sequence + 1) - first_row
    first_pair = (tile - first_row * GROUP // BLOCK_M - sequence) * BLOCK_M
    if first_pair >= length * GROUP:
        return

    pair = first_pair + tl.arange(0, BLOCK_M)
    live = pair < length * GROUP
    row = (first_row + pair // GROUP).to(tl.int64)
    head = kv_head * GROUP + pair % GROUP
    queries = _read(q + row * q_stride + head * DIM, live, None, None, DIM, BLOCK_D)
    if q_rope is not None:
        turned = _read(q_rope + row * q_rope_stride + head * ROPE, live, None, None, ROPE, BLOCK_R)

    # Each pair sees up to `last`, and the tile as a whole sees [low, high).
    low = tl.zeros((), tl.int32)
    if pages is None:
        last = tl.zeros((BLOCK_M,), tl.int32) + length - 1
    else:
        before = tl.load(computed + sequence)
        last = before + tl.minimum(pair // GROUP, length - 1)
        page_list = pages + tl.load(page_starts + sequence)
        if WINDOW:
            low = tl.maximum(before + first_pair // GROUP + 1 - WINDOW, 0)
    high, seen_by_all = tl.max(last) + 1, tl.min(last) + 1

    merged_peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
    merged_total = tl.zeros((BLOCK_M,), tl.float32)
    merged_output = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    lanes_here = LANES // tl.num_programs(2)
    for lane in range(tl.program_id(2) * lanes_here, (tl.program_id(2) + 1) * lanes_here):
        peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
        total = tl.zeros((BLOCK_M,), tl.float32)
        output = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for span in range((low // SPAN // LANES * LANES + lane) * SPAN, high, LANES * SPAN):
            # A block that a pair cannot see leaves its three results exactly as they were.
            first_block = tl.maximum(span, low // BLOCK_N * BLOCK_N)
            for start in range(first_block, tl.minimum(span + SPAN, high), BLOCK_N):
                token = start + tl.arange(0, BLOCK_N)
                present = (token >= low) & (token < high)
                if pages is None:
                    place = (first_row + token).to(tl.int64)
                else:
                    page = tl.load(page_list + token // PAGE, present, 0)
                    place = page.to(tl.int64) * PAGE + token % PAGE
                entry = place * kv_heads + kv_head
                key_rows = keys + place * key_stride + kv_head * DIM
                k = _read(key_rows, present, key_scales, entry, DIM, BLOCK_D)
                scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                scores = dot(queries, tl.trans(k), scores, PRECISION)
                if values is None:
                    k_rope = _read(key_rows + DIM, present, key_scales, entry, ROPE, BLOCK_R)
                    scores = dot(turned, tl.trans(k_rope), scores, PRECISION)
                    v = k
                else:
                    value_rows = values + place * value_stride + kv_head * DIM
                    v = _read(value_rows, present, value_scales, entry, DIM, BLOCK_D)
                if start + BLOCK_N > seen_by_all:
                    scores, v = _move_nans_to_scores(scores, v)
                age = last[:, None] - token[None, :]
                seen = age >= 0
                if WINDOW:
                    seen &= age < WINDOW
                scores = tl.where(seen, scores * scale, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                fade, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
                peak, total = new_peak, total * fade + tl.sum(weights, 1)
                output = dot(weights, v, output * fade[:, None], PRECISION)
        merged_peak, merged_total, merged_output = _merge(
            merged_peak, merged_total, merged_output, peak, total, output
        )

    at = (row * kv_heads * GROUP + head) * tl.num_programs(2) + tl.program_id(2)
    d = tl.arange(0, BLOCK_D)[None, :]
    tl.store(peaks + at, merged_peak, live)
    tl.store(totals + at, merged_total, live)
    tl.store(outputs + at[:, None] * DIM + d, merged_output, live[:, None] & (d < DIM))


@triton.jit(do_not_specialize=["count", "lanes"])
def finish(
    peaks, totals, outputs, out, count, lanes,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Merges and normalises what `attend` left for `count` heads."""
    head = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < count)[:, None] & (d < DIM)
    peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    output = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for lane in range(lanes):
        at = head * lanes + lane
        peak, total, output = _merge(
            peak, total, output,
            tl.load(peaks + at, head < count, 0.0),
            tl.load(totals + at, head < count, 1.0),
            tl.load(outputs + at[:, None] * DIM + d, inside, 0.0),
        )  # fmt: skip
    tl.store(out + head[:, None] * DIM + d, output / total[:, None], inside)
