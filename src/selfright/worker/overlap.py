"""The step loop for a device that works while Python does: it stays one step ahead.

The next step is scheduled and launched before this step's tokens have come back. A token that is
still on the device stands in its sequence as a negative number, and the device fills it in. A
sequence that turns out to have ended has wasted one row.
"""

from __future__ import annotations

from selfright.worker.execution.runner import Outcome
from selfright.worker.loop import StepLoop
from selfright.worker.scheduling.sequence import Chunk


class OverlappedLoop(StepLoop):
    _flight: list[Chunk] | None = None  # launched, and not yet sampled

    def _advance(self) -> list[Outcome]:
        flight, self._flight = self._flight, None
        failures: list[Outcome] = []
        if flight is None or all(chunk.sequence.retired for chunk in flight):
            flight, failures = self.runner.launch(self._next_chunks())
        else:
            self._name_suspects(flight)
        if failures or not self._may_run_ahead(flight):
            outcomes = [each for each in self.runner.read(flight) if not each[0].sequence.retired]
            self._measure(flight)
            return self._commit(failures + outcomes)

        waiting, finish = self.runner.sampler.start(flight)
        # Optimistic: if a sequence proves to have failed, its pages are withdrawn again.
        for chunk in flight:
            if not chunk.sequence.retired:
                self.scheduler.commit(chunk, 0)
        waiting_for = [
            (sequence, -1 - index)
            for index, sequence in enumerate(waiting)
            if len(sequence.tokens) + 1 < sequence.max_length
        ]
        for sequence, placeholder in waiting_for:
            sequence.tokens.append(placeholder)
        following = self.scheduler.schedule()
        self._name_suspects(flight + following)
        self._flight, failures = self.runner.launch(following)
        for sequence, _ in waiting_for:
            sequence.tokens.pop()
        outcomes = list(zip(flight, finish(), strict=True))
        self._measure(flight)
        return outcomes + failures

    def _may_run_ahead(self, flight: list[Chunk]) -> bool:
        """Not where the next step's rows depend on this step's results."""
        if not flight or any(sequence.alone for sequence in self.scheduler.running):
            return False
        if any(chunk.drafts or chunk.sequence.prompt_logprobs is not None for chunk in flight):
            return False
        # A draft goes on from the newest token, so where drafts look likely to pay, wait for it.
        live = [chunk for chunk in flight if not chunk.sequence.retired]
        return not self._proposals(live)
