"""Drafts copied from earlier text: `ngram` looks in the sequence, `suffix` in past outputs too."""

from __future__ import annotations

from collections.abc import Callable

from selfright.protocol.config import SpeculativeConfig
from selfright.worker.scheduling.pace import Pace
from selfright.worker.scheduling.sequence import Chunk, Sequence
from selfright.worker.speculation.matches import Follower, OutputMemory
from selfright.worker.speculation.proposer import MARGIN, room_for_drafts, step_cost


def _break_even(cost: Callable[[int], float], rows: int, expected_tokens: float) -> float:
    """The chance at which one more row raises a step's tokens per second."""
    even = min(expected_tokens * (cost(rows + 1) / cost(rows) - 1), 1)
    return even + MARGIN * (1 - even)


class LookupProposer:
    def __init__(self, config: SpeculativeConfig, pace: Pace, share_outputs: bool) -> None:
        self._config = config
        self._pace = pace
        self._memory = OutputMemory() if share_outputs and config.method == "suffix" else None
        self._followers: dict[int, Follower] = {}

    def propose(self, chunks: list[Chunk], rows: int) -> list[tuple[Chunk, list[int]]]:
        cost = step_cost(self._pace, chunks)
        least = _break_even(cost, len(chunks), len(chunks))
        if least > 0.9:  # in so full a batch, a guessed row costs as much as a certain one
            return []
        guesses: list[tuple[float, Chunk, int]] = []
        for chunk in chunks:
            follower = self._follower(chunk.sequence)
            follower.catch_up()
            most = min(self._config.num_speculative_tokens, room_for_drafts(chunk.sequence))
            for token, chance in follower.guesses(most):
                if chance < least:
                    break
                guesses.append((chance, chunk, token))
        if not guesses:
            return []

        # A sequence's chances only fall, and the sort is stable: its drafts stay in order.
        guesses.sort(key=lambda guess: -guess[0])
        drafts: dict[Chunk, list[int]] = {}
        expected = float(len(chunks))
        for total, (chance, chunk, token) in enumerate(guesses[:rows], len(chunks)):
            if chance < _break_even(cost, total, expected):
                break
            drafts.setdefault(chunk, []).append(token)
            expected += chance
        return list(drafts.items())

    def release(self, sequence: Sequence) -> None:
        # One that was never followed ran in a full batch, which has no time for this.
        if self._followers.pop(sequence.arrival, None) and self._memory:
            self._memory.add(sequence.tokens[sequence.prompt_length :], sequence.spec.cache_salt)

    def forget(self) -> None:
        if self._memory:
            self._memory = OutputMemory()

    def _follower(self, sequence: Sequence) -> Follower:
        if sequence.arrival not in self._followers:
            self._followers[sequence.arrival] = Follower(
                sequence.tokens,
                self._config.prompt_lookup_min,
                self._config.prompt_lookup_max,
                self._memory,
                sequence.spec.cache_salt,
            )
        return self._followers[sequence.arrival]
