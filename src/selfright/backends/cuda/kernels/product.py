"""Matrix products, each with the work that follows it, and embeddings.

An output is one sum over all the inputs, from the first to the last, in one accumulator. So a
tile's shape, which follows the batch, changes no bit.
"""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import (
    INTERPRETED,
    activate,
    await_inputs,
    begin,
    dot,
    let_next_start,
    store,
    store_in_cache,
)
from selfright.backends.cuda.kernels.formats import prefetch_weights, read_block, read_weights

ROW_TILES_TOGETHER = tl.constexpr(16)  # their inputs stay in the L2 cache
PIECE_FLOATS_A_WARP = tl.constexpr(1024)


@triton.jit
def _tile(OUTPUTS: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's tile of rows, and its tile of outputs."""
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    at = tl.program_id(0)
    first = at // (ROW_TILES_TOGETHER * ACROSS) * ROW_TILES_TOGETHER
    together = tl.minimum(tl.num_programs(0) // ACROSS - first, ROW_TILES_TOGETHER)
    at -= first * ACROSS
    return first + at % together, at // together


@triton.jit
def _outputs(tile, OUTPUTS: tl.constexpr, APART: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's outputs, or with APART its pairs of outputs that are so far apart.

    The two of a pair lie 8 places apart, where tensor cores leave them in one thread.
    """
    j = tl.arange(0, BLOCK_N)
    if APART:
        pair = tl.minimum(tile * (BLOCK_N // 2) + j // 16 * 8 + j % 8, OUTPUTS // 2 - 1)
        return pair // APART * 2 * APART + pair % APART + j // 8 % 2 * APART
    else:
        return tl.minimum(tile * BLOCK_N + j, OUTPUTS - 1)


@triton.jit
def _unpair(total):
    M: tl.constexpr = total.shape[0]
    N: tl.constexpr = total.shape[1]
    return total.reshape(M, N // 16, 2, 8).permute(0, 1, 3, 2).reshape(M, N // 2, 2).split()


@triton.jit
def _sum(
    x_rows, live, values, scales, offsets, order, n,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[rows, outputs]. Weights are the left operand: only it must fill a tensor core's 64 rows."""
    total = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float64 if INTERPRETED else tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        if order is None:
            inputs = read_block(x_rows, live, start, INPUTS, BLOCK_K)
        else:
            k = start + tl.arange(0, BLOCK_K)[None, :]
            columns = tl.load(order + k, k < INPUTS, 0)
            inputs = tl.load(x_rows[:, None] + columns, live[:, None] & (k < INPUTS), 0)
        tile = read_weights(values, scales, offsets, n, start, INPUTS, KIND, GROUP, BLOCK_K)
        total = dot(tile, tl.trans(inputs), total, PRECISION)
    let_next_start()
    return tl.trans(total).to(tl.float32)


@triton.jit
def _pieces(total, WARPS: tl.constexpr):
    """The tile, cut into runs of rows so that what finishes each fits in the registers."""
    FLOATS: tl.constexpr = total.shape[0] * total.shape[1]
    pieces = (total,)
    for level in tl.static_range(3):
        if FLOATS >> level > WARPS * PIECE_FLOATS_A_WARP and total.shape[0] >> level > 16:
            halves = ()
            for i in tl.static_range(1 << level):
                both = pieces[i].reshape(2, total.shape[0] >> (level + 1), total.shape[1])
                halves += both.permute(1, 2, 0).split()
            pieces = halves
    return pieces


@triton.jit
def _rows(first, rows, places, COUNT: tl.constexpr):
    """COUNT rows of the result, and which of them exist. The others stand for a row that does."""
    m = first + tl.arange(0, COUNT)
    if places is None:
        return tl.minimum(m, rows - 1).to(tl.int64), m < rows
    else:
        m = tl.load(places + m)
        return tl.maximum(m, 0).to(tl.int64), m >= 0


@triton.jit
def _shifted(total, m, n, bias, added, OUTPUTS: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + n, n < OUTPUTS, 0.0)[None, :]
    if added is not None:
        total += tl.load(added + m[:, None] * OUTPUTS + n[None, :], (n < OUTPUTS)[None, :], 0.0)
    return total


@triton.jit(do_not_specialize=["rows"])
def product(
    x, x_stride, rows, values, scales, offsets, order, bias, added,
    out, residual, residual_stride, places, tile_matrices,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr, PREFETCH: tl.constexpr,
    SHARE: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """out = activation(x @ matrix.T + bias + added) + residual. Each extra may be None.

    If GATED, the activation is of the first half of the outputs, and multiplies the second half.
    The grid is (tiles, heads), and head h has matrix h of the stack. With `places` (see
    experts.gather), a tile has its own matrix and rows, and row r comes from row r // SHARE of x.
    """
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    row_tile, tile = _tile(OUTPUTS, BLOCK_N)
    head = tl.program_id(1)
    outputs = _outputs(tile, OUTPUTS, WIDTH if GATED else 0, BLOCK_N)
    if places is None:
        matrix = head.to(tl.int64)
        prefetch_weights(values, matrix * OUTPUTS + outputs, INPUTS, KIND, PREFETCH)
        await_inputs()
    else:
        await_inputs()
        matrix = tl.load(tile_matrices + row_tile).to(tl.int64)
        if matrix < 0:
            return
    if order is not None:
        order += matrix * INPUTS
    sources, present = _rows(row_tile * BLOCK_M, rows, places, BLOCK_M)
    total = _sum(
        x + sources // SHARE * x_stride + head * INPUTS, present, values, scales, offsets, order,
        matrix * OUTPUTS + outputs, INPUTS, KIND, GROUP, PRECISION, BLOCK_K,
    )  # fmt: skip

    n = tile * COLUMNS + tl.arange(0, COLUMNS)
    pieces = _pieces(total, WARPS)
    HEIGHT: tl.constexpr = BLOCK_M // len(pieces)
    for i in tl.static_range(len(pieces)):
        m, live = _rows(row_tile * BLOCK_M + i * HEIGHT, rows, places, HEIGHT)
        inside = live[:, None] & (n < WIDTH)[None, :]
        if GATED:
            gate, up = _unpair(pieces[i])
            result = activate(_shifted(gate, m, n, bias, added, OUTPUTS), ACTIVATION)
            result *= _shifted(up, m, n + WIDTH, bias, added, OUTPUTS)
        else:
            result = activate(_shifted(pieces[i], m, n, bias, added, OUTPUTS), ACTIVATION)
        if residual is not None:
            result += tl.load(residual + m[:, None] * residual_stride + n[None, :], inside, 0.0)
        store(out + (m[:, None] * tl.num_programs(1) + head) * WIDTH + n[None, :], result, inside)


@triton.jit
def _store_pairs(
    target, rows, live, n, first, second,
    WIDTH: tl.constexpr, HALF: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    pointers = target + rows[:, None] * WIDTH + n[None, :]
    inside = live[:, None] & ((n >= 0) & (n < WIDTH))[None, :]
    if CACHE:
        store_in_cache(pointers, first, inside)
        store_in_cache(pointers + HALF, second, inside)
    else:
        store(pointers, first, inside)
        store(pointers + HALF, second, inside)


@triton.jit(do_not_specialize=["rows"])
def project_heads(
    x, x_stride, rows, values, scales, offsets, order, bias, added,
    angles, places, queries, key_cache, value_cache,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr, PREFETCH: tl.constexpr,
    KEYS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Projects queries, KEYS keys and as many values, applies rope, and writes to the cache.

    It is `product` and then heads.place_heads, for heads of 2 * HALF that are turned whole.
    """
    QUERIES: tl.constexpr = OUTPUTS - 2 * KEYS
    row_tile, tile = _tile(OUTPUTS, BLOCK_N)
    outputs = _outputs(tile, OUTPUTS, HALF, BLOCK_N).to(tl.int64)
    prefetch_weights(values, outputs, INPUTS, KIND, PREFETCH)
    await_inputs()
    sources, present = _rows(row_tile * BLOCK_M, rows, None, BLOCK_M)
    total = _sum(
        x + sources * x_stride, present, values, scales, offsets, order, outputs,
        INPUTS, KIND, GROUP, PRECISION, BLOCK_K,
    )  # fmt: skip

    first_pair, end_pair = tile * (BLOCK_N // 2), (tile + 1) * (BLOCK_N // 2)
    pair = first_pair + tl.arange(0, BLOCK_N // 2)
    n = pair // HALF * 2 * HALF + pair % HALF
    pieces = _pieces(total, WARPS)
    HEIGHT: tl.constexpr = BLOCK_M // len(pieces)
    for i in tl.static_range(len(pieces)):
        m, live = _rows(row_tile * BLOCK_M + i * HEIGHT, rows, None, HEIGHT)
        place = tl.load(places + m).to(tl.int64)  # -1 for a row that only pads the batch
        cached = live & (place >= 0)
        a, b = _unpair(pieces[i])
        a, b = (
            _shifted(a, m, n, bias, added, OUTPUTS),
            _shifted(b, m, n + HALF, bias, added, OUTPUTS),
        )
        if 2 * end_pair > QUERIES + KEYS:
            _store_pairs(value_cache, place, cached, n - QUERIES - KEYS, a, b, KEYS, HALF, True)
        if 2 * first_pair < QUERIES + KEYS:
            angle = angles + m[:, None] * (2 * HALF) + (pair % HALF)[None, :]
            cos, sin = tl.load(angle), tl.load(angle + HALF)
            first, second = a * cos - b * sin, b * cos + a * sin
            if 2 * first_pair < QUERIES:
                _store_pairs(queries, m, live, n, first, second, QUERIES, HALF, False)
            if 2 * end_pair > QUERIES:
                _store_pairs(key_cache, place, cached, n - QUERIES, first, second, KEYS, HALF, True)


@triton.jit(do_not_specialize=["rows"])
def embed(
    ids, offset, scale, out, rows, values, scales, offsets, order,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """table[ids + offset] * scale, or zeros for an id that this shard lacks."""
    begin()
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.load(ids + m, m < rows, 0).to(tl.int64) + offset
    start = tl.program_id(1) * BLOCK_K
    here = (n >= 0) & (n < OUTPUTS)
    n = tl.where(here, n, 0)
    tile = read_weights(values, scales, offsets, n, start, INPUTS, KIND, GROUP, BLOCK_K)
    tile = tl.where(here[:, None], tile.to(tl.float32) * scale, 0.0)
    k = start + tl.arange(0, BLOCK_K)
    inside = (m < rows)[:, None] & (k < INPUTS)[None, :]
    if order is not None:
        k = tl.load(order + k, k < INPUTS, 0)
    tl.store(out + m.to(tl.int64)[:, None] * INPUTS + k[None, :], tile, inside)
