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
    _in_flight: list[Chunk] | None = None  # launched, and not yet sampled

    def _advance(self) -> list[Outcome]:
        in_flight, self._in_flight = self._in_flight, None
        failures: list[Outcome] = []
        if in_flight is None or all(chunk.sequence.retired for chunk in in_flight):
            in_flight, failures = self.runner.launch(self._next_chunks())
        else:
            self._name_suspects(in_flight)
        if failures or not self._may_run_ahead(in_flight):
            outcomes = [
                each for each in self.runner.read(in_flight) if not each[0].sequence.retired
            ]
            self._measure(in_flight)
            return self._commit(failures + outcomes)

        waiting, finish = self.runner.sampler.start(in_flight)
        # Optimistic: if a sequence proves to have failed, its pages are unpublished again.
        for chunk in in_flight:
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
        self._name_suspects(in_flight + following)
        self._in_flight, failures = self.runner.launch(following)
        for sequence, _ in waiting_for:
            sequence.tokens.pop()
        outcomes = list(zip(in_flight, finish(), strict=True))
        self._measure(in_flight)
        return outcomes + failures

    def _may_run_ahead(self, in_flight: list[Chunk]) -> bool:
        """Not where the next step's rows depend on this step's results."""
        if not in_flight or any(sequence.alone for sequence in self.scheduler.running):
            return False
        if any(chunk.drafts or chunk.sequence.prompt_logprobs is not None for chunk in in_flight):
            return False
        if any(chunk.sequence.spec.sampling.logprob_token_ids for chunk in in_flight):
            return False  # their logits are read a second time
        if any(map(self.runner.embeds_on_host, in_flight)):
            return False
        # A draft goes on from the newest token, so where drafts look likely to pay, wait for it.
        live = [chunk for chunk in in_flight if not chunk.sequence.retired]
        return not self._proposals(live)
