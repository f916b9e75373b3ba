"""`Draw`'s rules. `rules` has a row of float64 for each draw, with the columns below."""

import triton
import triton.language as tl

from selfright.backends import interface

FIELDS = ("row", "vocab_limit", "uniform", "temperature", "top_k", "top_p", "min_p", "forced",
          "logprobs")  # fmt: skip
ROW, LIMIT, UNIFORM, TEMPERATURE, TOP_K, TOP_P, MIN_P, FORCED, LOGPROBS, MASK, MASK_WORDS, RULES = (
    tl.constexpr(column) for column in range(len(FIELDS) + 3)
)
NON_FINITE = tl.constexpr(interface.NON_FINITE)
NOTHING_ALLOWED = tl.constexpr(interface.NOTHING_ALLOWED)


@triton.jit
def constrain(logits, stride, rules, masks, scores, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Copies a draw's logits, with minus infinity for padding and for what its mask rules out."""
    draw = tl.program_id(0).to(tl.int64)
    rule = rules + draw * RULES
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(rule + MASK_WORDS).to(tl.int32)  # -1 if there is no mask
    word = tl.load(masks + tl.load(rule + MASK).to(tl.int32) + i // 32, i // 32 < words, 0)
    allowed = (words < 0) | (((word >> (i % 32)) & 1) != 0)
    allowed &= (i < WIDTH) & (i < tl.load(rule + LIMIT))
    row = logits + tl.load(rule + ROW).to(tl.int64) * stride
    tl.store(scores + draw * WIDTH + i, tl.load(row + i, allowed, float("-inf")), i < WIDTH)


@triton.jit
def _chances(scores, i, peak, floor, temperature, min_p, WIDTH: tl.constexpr):
    """Relative to the best token's; zero below the floor, and below min_p."""
    score = tl.load(scores + i, i < WIDTH, float("-inf"))
    chance = tl.exp((score - peak) / temperature)
    return tl.where((score >= floor) & (chance >= min_p), chance, 0.0).to(tl.float64)


@triton.jit
def _quantile(
    scores, share, peak, floor, temperature, min_p, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """The first index at which the chances' running sum passes `share` of their total."""
    sums = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, WIDTH, BLOCK):
        sums += _chances(
            scores, start + tl.arange(0, BLOCK), peak, floor, temperature, min_p, WIDTH
        )
    remaining = share * tl.sum(sums)
    found = tl.zeros((), tl.int32)
    at = tl.zeros((), tl.int32)
    while (remaining >= 0) & (at < WIDTH):
        i = at + tl.arange(0, BLOCK)
        chances = _chances(scores, i, peak, floor, temperature, min_p, WIDTH)
        past = tl.min(tl.where((chances > 0) & (tl.cumsum(chances, 0) > remaining), i, WIDTH))
        # If rounding leaves the sum short, the last token that has a chance is taken.
        found = tl.minimum(past, tl.maximum(found, tl.max(tl.where(chances > 0, i, 0))))
        remaining = tl.where(past < WIDTH, -1.0, tl.maximum(remaining - tl.sum(chances), 0.0))
        at += BLOCK
    return found


@triton.jit(do_not_specialize=["result_stride"])
def choose(
    logits, stride, rules, all_scores, all_descending, results, result_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes a draw's token, its logit, its rank, and the log of the row's sum of exponentials.

    `all_descending` holds the scores sorted, if some draw has a top_k or top_p.
    """
    draw = tl.program_id(0).to(tl.int64)
    rule, scores = rules + draw * RULES, all_scores + draw * WIDTH
    row = logits + tl.load(rule + ROW).to(tl.int64) * stride
    raw_peak = tl.full((), float("-inf"), tl.float32)
    peak = tl.full((), float("-inf"), tl.float32)
    token = tl.full((), NOTHING_ALLOWED, tl.int32)
    poison = tl.zeros((BLOCK,), tl.float32)  # NaN wherever a logit is not finite
    for start in range(0, WIDTH, BLOCK):
        i = start + tl.arange(0, BLOCK)
        raw = tl.load(row + i, i < WIDTH, -3e38)
        poison += raw * 0.0
        raw_peak = tl.maximum(raw_peak, tl.max(raw))
        score = tl.load(scores + i, i < WIDTH, float("-inf"))
        best = tl.max(score)
        token = tl.where(best > peak, tl.min(tl.where(score == best, i, WIDTH)), token)
        peak = tl.maximum(peak, best)

    temperature = tl.load(rule + TEMPERATURE).to(tl.float32)
    forced = tl.load(rule + FORCED).to(tl.int32)
    if tl.sum(poison) != 0:
        token = tl.full((), NON_FINITE, tl.int32)
    elif forced >= 0:
        token = forced
    elif (token >= 0) & (temperature > 1e-30):
        min_p = tl.load(rule + MIN_P).to(tl.float32)
        top_k, top_p = tl.load(rule + TOP_K), tl.load(rule + TOP_P)
        descending = all_descending + draw * WIDTH
        floor = tl.full((), float("-inf"), tl.float32)
        if (top_k > 0) & (top_k < WIDTH):
            floor = tl.load(descending + top_k.to(tl.int32) - 1)
        if top_p < 1:
            last = _quantile(descending, top_p, peak, floor, temperature, min_p, WIDTH, BLOCK)
            floor = tl.load(descending + last)
        uniform = tl.load(rule + UNIFORM)
        token = _quantile(scores, uniform, peak, floor, temperature, min_p, WIDTH, BLOCK)

    result = results + draw * result_stride
    tl.store(result, token.to(tl.float64))
    if (token >= 0) & (tl.load(rule + LOGPROBS) >= 0):
        chosen, limit = tl.load(row + token), tl.load(rule + LIMIT)
        sums = tl.zeros((BLOCK,), tl.float32)
        better = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, WIDTH, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            logit = tl.load(row + ids, ids < WIDTH, float("-inf"))
            sums += tl.exp(logit - raw_peak)
            better += ((logit > chosen) & (ids < limit)).to(tl.int32)
        tl.store(result + 1, chosen.to(tl.float64))
        tl.store(result + 2, (1 + tl.sum(better)).to(tl.float64))
        tl.store(result + 3, raw_peak.to(tl.float64) + tl.log(tl.sum(sums)).to(tl.float64))
