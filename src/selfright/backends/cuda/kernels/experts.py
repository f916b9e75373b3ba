"""Routing, and the grouping that lets one product serve every expert, or every adapter, at once."""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import begin


@triton.jit
def _best(merit, available, index):
    """The index of the best available entry, lowest first on a tie."""
    peak = tl.max(tl.where(available, merit, float("-inf")))
    return tl.min(tl.where(available & (merit == peak), index, 1 << 30))


@triton.jit
def route(
    logits, stride, bias, chosen, weights, scale,
    TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes one row's experts and their weights, best first. Experts lie as [GROUPS, SIZE]."""
    begin()
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_S)[None, :]
    expert = group[:, None] * SIZE + member
    available = (group < GROUPS)[:, None] & (member < SIZE)
    scores = tl.load(logits + row * stride + expert, available, float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores = scores / tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merit = scores
    if bias is not None:
        merit += tl.load(bias + expert, available, 0.0)
    merit = tl.where(merit == merit, merit, 1e30)  # a NaN is chosen, so that it shows

    if GROUPS > 1:
        members = tl.where(available, merit, float("-inf"))
        worth = tl.max(members, 1)
        if SIZE > 1:
            first = tl.min(tl.where(members == worth[:, None], member, BLOCK_S), 1)
            worth += tl.max(tl.where(member == first[:, None], float("-inf"), members), 1)
        tied = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied).to(tl.int32), 1)
        available &= (ahead < TOP_GROUPS)[:, None]

    rank = tl.arange(0, BLOCK_K)
    shares = tl.zeros((BLOCK_K,), tl.float32)
    for i in range(TOP_K):
        best = _best(merit, available, expert)
        taken = available & (expert == best)
        shares = tl.where(rank == i, tl.sum(tl.where(taken, scores, 0.0)), shares)
        available &= expert != best
        tl.store(chosen + row * TOP_K + i, best)
    if NORMALIZE:
        shares = shares / (tl.sum(shares) + 1e-20)
    tl.store(weights + row * TOP_K + rank, shares * scale, rank < TOP_K)


@triton.jit(do_not_specialize=["count"])
def gather(
    choices, count, ids, places, tile_matrices, last_tile,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Program i lists the choices that equal ids[i], in whole tiles of their own.

    All three outputs start at -1. Which tiles a matrix gets is a race, which changes no result.
    """
    begin()
    matrix = tl.program_id(0)
    wanted = tl.load(ids + matrix)
    found = tl.zeros((), tl.int32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        found += tl.sum((tl.load(choices + at, at < count, -1) == wanted).to(tl.int32))
    tiles = (found + BLOCK_M - 1) // BLOCK_M
    first = tl.atomic_add(last_tile, tiles) + 1
    for tile in range(tiles):
        tl.store(tile_matrices + first + tile, matrix)
    filled = first * BLOCK_M
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        ours = (tl.load(choices + at, at < count, -1) == wanted).to(tl.int32)
        tl.store(places + filled + tl.cumsum(ours, 0) - 1, at, ours != 0)
        filled += tl.sum(ours)


@triton.jit
def combine(results, weights, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up one row's experts, best first."""
    begin()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for i in range(TOP_K):
        place = row * TOP_K + i
        total += tl.load(results + place * WIDTH + column, column < WIDTH) * tl.load(
            weights + place
        )
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
