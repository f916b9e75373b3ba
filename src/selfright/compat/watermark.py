"""Detects the Gumbel watermark in text that vLLM wrote. Selfright itself writes none.

A key and the tokens before a position give each token a uniform number, and watermarked text
favours high ones. In other text, -log(1 - u) is exponential, so its sum has a gamma distribution.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfright.api.refused import refuse
from selfright.protocol import checks

_WORD = 2**32
_CONTEXT_TAG, _TOKEN_TAG = int.from_bytes(b"WMCX", "big"), int.from_bytes(b"WMTK", "big")


@dataclass(frozen=True)
class WatermarkDetection:
    score: float
    p_value: float
    num_scored_tokens: int
    is_watermarked: bool


@dataclass
class GumbelWatermarkDetector:
    key: int
    context_width: int = 4
    p_value_threshold: float = 0.01
    prf: str = "philox"
    deduplicate_contexts: bool = True  # a context that repeats is no new evidence

    def __post_init__(self) -> None:
        checks.integer("key", self.key, 0, 2**64 - 1)
        checks.integer("context_width", self.context_width, 1, 1024)
        checks.number("p_value_threshold", self.p_value_threshold, 0, 1, above=True)
        if self.prf != "philox":
            refuse(f"prf {self.prf!r}", "Use 'philox'")

    def detect(self, token_ids: Sequence[int]) -> WatermarkDetection:
        padded = (*[_WORD - 1] * self.context_width, *map(int, token_ids))
        seen, scores = set(), []
        for start, token in enumerate(padded[self.context_width :]):
            context = padded[start : start + self.context_width]
            if not (self.deduplicate_contexts and context in seen):
                seen.add(context)
                scores.append(-math.log1p(-self._uniform(context, token)))
        score = math.fsum(scores)
        p_value = _gamma_tail(score, len(scores))
        found = bool(scores) and p_value <= self.p_value_threshold
        return WatermarkDetection(score, p_value, len(scores), found)

    def _uniform(self, context: tuple[int, ...], token: int) -> float:
        high, low = divmod(self.key, _WORD)
        state: Sequence[int] = (_CONTEXT_TAG, len(context), 0, 0)
        for start in range(0, len(context), 4):
            block = context[start : start + 4]
            block += tuple(_WORD - 1 - lane for lane in range(len(block), 4))
            state = philox([a ^ b for a, b in zip(state, block, strict=True)], low ^ start, high)
        group, lane = divmod(token, 4)
        word = philox((group, *state[:3]), low ^ state[3], high ^ _TOKEN_TAG)[lane]
        return float(np.float32((word // 256 + 1) / (2**24 + 1)))


def philox(counter: Sequence[int], key_low: int, key_high: int) -> tuple[int, int, int, int]:
    """Philox4x32-10, of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"."""
    a, b, c, d = counter
    for step in range(10):
        a_high, a_low = divmod(a * 0xD2511F53, _WORD)
        c_high, c_low = divmod(c * 0xCD9E8D57, _WORD)
        a = c_high ^ b ^ (key_low + step * 0x9E3779B9) % _WORD
        c = a_high ^ d ^ (key_high + step * 0xBB67AE85) % _WORD
        b, d = c_low, a_low
    return a, b, c, d


def _gamma_tail(total: float, count: int) -> float:
    """The chance that `count` exponentials add up to more: that a Poisson count falls short."""
    if not count:
        return 1.0
    terms = (math.exp(k * math.log(total) - total - math.lgamma(k + 1)) for k in range(count))
    return min(math.fsum(terms), 1.0)
