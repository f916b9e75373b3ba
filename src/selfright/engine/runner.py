"""Runs one step's chunks through the model and the sampler."""

from __future__ import annotations

from typing import NamedTuple

from selfright.engine.batch import BatchBuilder
from selfright.engine.images import ImageEncoder, Span
from selfright.engine.recording import Recording
from selfright.engine.sampler import Sampler, fail
from selfright.engine.sequence import Chunk
from selfright.messages import Update


class KernelTime(NamedTuple):
    total: float = 0.0
    attention: float = 0.0


class Runner:
    def __init__(self, recording: Recording) -> None:
        self._program = recording.program
        self._sampler = Sampler(recording.program, recording.model.vocab_size)
        self._spent = KernelTime()
        self.images: ImageEncoder | None = None
        if recording.model.vision and recording.vision_program:
            self.images = ImageEncoder(recording.model.vision, recording.vision_program)

    def run(self, chunks: list[Chunk]) -> list[Update]:
        """One update for each chunk. It raises only for what no one sequence can be blamed for."""
        spans: dict[Chunk, list[Span]] = {}
        failures: dict[Chunk, Update] = {}
        builder = BatchBuilder()
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.spec.images and self.images:
                try:
                    spans[chunk] = self.images.spans(chunk)
                except Exception as error:
                    failures[chunk] = fail(Update(sequence.id, sequence.output_length), error)
                    continue
            tokens = sequence.tokens[chunk.start : chunk.stop] + chunk.drafts
            builder.add(sequence.holding, chunk.start, tokens, chunk.outputs)
        sound = [chunk for chunk in chunks if chunk not in failures] if failures else chunks
        if sound:
            batch = builder.build()
            if spans and self.images:
                self.images.place(batch, sound, spans)
            self._program.run(batch)
        updates = self._sampler.sample(sound)
        if not failures:
            return updates
        rest = iter(updates)
        return [failures.get(chunk) or next(rest) for chunk in chunks]

    def kernel_time(self) -> KernelTime:
        """Spent in the language model since the last call."""
        total = attention = 0.0
        for operation, seconds in self._program.timings().items():
            total += seconds
            if "attention" in operation:
                attention += seconds
        before, self._spent = self._spent, KernelTime(total, attention)
        return KernelTime(total - before.total, attention - before.attention)
