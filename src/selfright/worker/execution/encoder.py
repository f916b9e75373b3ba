"""Runs an encoder-decoder model's encoder between steps, into the pages that its sequences hold."""

from __future__ import annotations

from functools import partial

import numpy as np

from selfright.backends.interface import Batch, Program
from selfright.models.encoder_decoder import EncoderDecoder
from selfright.ops.matrices import Ints
from selfright.protocol.encoder_decoder import EncoderInput
from selfright.protocol.messages import SequenceSpec
from selfright.system.fair_queue import Share
from selfright.worker.execution.batch import page_rows
from selfright.worker.execution.slices import Run, SlicedJob
from selfright.worker.scheduling.sequence import Sequence


class Encoder:
    """Requests of the best rank take turns, so a long recording does not hold up a short one."""

    def __init__(self, model: EncoderDecoder, program: Program) -> None:
        self.limits = model.limits
        self._model = model
        self._program = program
        self._job: SlicedJob[None] | None = None
        self._inputs: dict[Sequence, object] = {}  # of the job, each with the pages that it writes
        self._turns: dict[Share, None] = {}  # the longest ago first

    @staticmethod
    def place(batch: Batch, sequences: list[Sequence]) -> None:
        """Tells a batch of the decoder where its sequences' encoded inputs lie."""
        batch.encoder_pages = page_rows([s.encoder_output for s in sequences if s.encoder_output])
        lengths = [s.spec.encoder_input.length for s in sequences if s.spec.encoder_input]
        batch.encoder_lengths = np.array(lengths, np.int32)

    def problem(self, spec: SequenceSpec) -> str | None:
        given, limits = spec.encoder_input, self.limits
        if given is None or not 0 < given.length <= limits.length:
            return f"This model's encoder needs an input of 1 to {limits.length} rows."
        if len(given.tokens) != (0 if limits.samples else given.length):
            return f"The encoder cannot take {len(given.tokens)} tokens as {given.length} rows."
        if spec.sampling.speech and spec.sampling.speech.aligns and not limits.aligns:
            return "This model cannot say where its tokens start."
        return None

    def blank_input(self) -> EncoderInput:
        """A few rows, for warming up."""
        length = min(self.limits.length, 8)
        return EncoderInput(length, b"", [] if self.limits.samples else [0] * length)

    def choose(self, running: list[Sequence]) -> list[Sequence]:
        """Whose inputs the next slice is for. Pages that were given back are written no more."""
        wanting = [sequence for sequence in running if sequence.awaits_encoder]
        if self._job:
            is_held = all(s.encoder_output is held for s, held in self._inputs.items())
            if is_held and next(iter(self._inputs)).share.rank <= wanting[0].share.rank:
                return list(self._inputs)
            self._job.cancel()
            self._job = None
        self._inputs = {s: s.encoder_output for s in self._next_inputs(wanting)} if wanting else {}
        return list(self._inputs)

    def advance(self) -> bool:
        """One slice, for those that `choose` has just named. True once their pages are written."""
        if self._job is None:
            given = [s.spec.encoder_input for s in self._inputs if s.spec.encoder_input]
            pages = page_rows([s.encoder_output for s in self._inputs if s.encoder_output])
            self._job = SlicedJob(self._program, partial(self._encode, given, pages))
        if not self._job.advance():
            return False
        job, self._job, self._inputs = self._job, None, {}
        job.result()
        return True

    def _next_inputs(self, wanting: list[Sequence]) -> list[Sequence]:
        """As many as one pass holds. A suspect of a crash goes alone."""
        equals = [sequence for sequence in wanting if sequence.share.rank == wanting[0].share.rank]
        shares = {sequence.share for sequence in equals}
        self._turns = {share: None for share in self._turns if share in shares}
        places = {share: place for place, share in enumerate(self._turns)}
        chosen: list[Sequence] = []
        room = self.limits.length
        for sequence in sorted(equals, key=lambda sequence: places.get(sequence.share, -1)):
            assert sequence.spec.encoder_input is not None
            room -= sequence.spec.encoder_input.length
            if chosen and (room < 0 or sequence.alone or chosen[0].alone):
                break
            chosen.append(sequence)
            self._turns[sequence.share] = self._turns.pop(sequence.share, None)
        return chosen

    def _encode(self, given: list[EncoderInput], pages: Ints, run: Run) -> None:
        inputs = [self._model.encoder_inputs(each) for each in given]
        tokens = [each.tokens or [0] * each.length for each in given]
        run(
            Batch(
                tokens=np.concatenate(tokens, dtype=np.int32),
                row_starts=np.cumsum([0, *map(len, tokens)], dtype=np.int32),
                computed=np.zeros(len(given), np.int32),
                pages=pages,
                outputs=np.zeros(0, np.int32),
                inputs={name: np.concatenate([x[name] for x in inputs]) for name in inputs[0]},
            )
        )
