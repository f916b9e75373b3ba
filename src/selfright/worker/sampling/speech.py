"""Keeps Whisper's output in form: an opening, then runs of text, each between two times."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from selfright.backends.interface import Draw, Program
from selfright.ops.matrices import Floats
from selfright.protocol.encoder_decoder import SpeechRules

_Mask = NDArray[np.bool_]


def in_form(draw: Draw, rules: SpeechRules, output: list[int], program: Program) -> Draw:
    """`draw`, among only the tokens that may follow `output`."""
    said, size = output[len(rules.opening) :], draw.vocab_limit
    if said and rules.first_time is None:
        return draw
    allowed = np.zeros(-(-size // 32) * 32, bool)
    if len(output) < len(rules.opening):
        allowed[list(rules.opening[len(output)])] = True
    else:
        asked = draw.allowed
        allowed[:size] = asked is None or np.unpackbits(asked.view(np.uint8), None, size, "little")
        if draw.banned is not None:
            allowed[draw.banned[draw.banned < size]] = False
        if not said:
            allowed[list(rules.banned_first)] = False
        if rules.first_time is not None:
            _keep_times_in_order(allowed, said, rules, rules.first_time)
            _prefer_a_time(allowed[:size], program.result()[draw.row, :size], rules.first_time)
    bits = np.packbits(allowed, bitorder="little").view(np.int32)
    return replace(draw, allowed=bits, banned=None)


def _keep_times_in_order(
    allowed: _Mask, said: list[int], rules: SpeechRules, first_time: int
) -> None:
    allowed[first_time - 1] = False  # the token that says that there are no times
    if not said:
        allowed[:first_time] = False
        if rules.latest_start is not None:
            allowed[rules.latest_start + 1 :] = False
    elif said[-1] < first_time:  # in a run of text, which must take some time
        allowed[first_time : max(said) + 1] = False
    elif len(said) > 1 and said[-2] < first_time:  # a run has ended: the next may start at once
        allowed[: rules.end] = allowed[first_time : said[-1]] = False
    else:
        allowed[first_time:] = False


def _prefer_a_time(allowed: _Mask, logits: Floats, first_time: int) -> None:
    """Neighbouring times share their chance, so they count as one against the best other token."""
    scores = np.where(allowed, logits, -np.inf)
    times = scores[first_time:]
    peak = times.max(initial=-np.inf)
    if np.isfinite(peak) and peak + np.log(np.exp(times - peak).sum()) > scores[:first_time].max():
        allowed[:first_time] = False
