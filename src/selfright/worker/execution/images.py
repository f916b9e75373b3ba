"""Runs the vision tower between steps, and puts its embeddings and rope positions into them."""

from __future__ import annotations

from functools import partial

import numpy as np
from cachetools import LRUCache

from selfright.backends.interface import Batch, Program
from selfright.models.interface import Encoded, VisionTower
from selfright.protocol.messages import Image
from selfright.worker.execution.slices import Run, SlicedJob
from selfright.worker.scheduling.sequence import Chunk, Sequence

_KEPT_BYTES = 64 << 20
_UNREAD_BYTES = 64 << 20  # with this much ready for prompts that can go on, the tower waits

_Key = tuple[str | None, bytes, int, int]


def _next_key(sequence: Sequence) -> _Key | None:
    image = sequence.next_to_encode()
    if image is None:
        return None
    return sequence.spec.cache_salt, image.digest, image.height, image.width


def _room(sequence: Sequence, image: Image) -> int:
    tokens = sequence.tokens[image.start : image.start + image.length]
    return tokens.count(tokens[0])


class ImageEncoder:
    """A running sequence holds each of its images from when it is encoded until it has been read.

    So an image that the prefix cache covers is never encoded. Recent ones are kept besides.
    """

    def __init__(self, tower: VisionTower, program: Program) -> None:
        self._tower = tower
        self._program = program
        # One that is larger than the limit is still kept, alone.
        self._kept = LRUCache[_Key, Encoded](_KEPT_BYTES, lambda x: min(x.nbytes, _KEPT_BYTES))
        self._readers: list[Sequence] = []
        self._job: tuple[_Key, SlicedJob[Encoded]] | None = None

    def forget(self) -> None:
        self._kept.clear()

    def warm_up(self) -> None:
        self.encode(self._tower.blank_image(), self._program.run)

    def choose(self, running: list[Sequence]) -> Sequence | None:
        """Hands out the images that are kept, and says whose next image the tower is to work on."""
        readers = [sequence for sequence in running if sequence.spec.images]
        for sequence in set(self._readers).difference(readers):
            sequence.encoded.clear()
        self._readers = readers
        for sequence in readers:
            self._hand_out(sequence)
        wanting = [sequence for sequence in readers if sequence.next_to_encode()]
        if self._job:
            key, job = self._job
            for sequence in wanting:
                if _next_key(sequence) == key and sequence.share.rank == wanting[0].share.rank:
                    return sequence
            self._job = None
            job.cancel()
        if not wanting:
            return None
        able = (
            s for s in readers if s.share.rank <= wanting[0].share.rank and not s.awaits_encoder
        )
        unread = sum(image.nbytes for sequence in able for image in sequence.encoded.values())
        return wanting[0] if unread < _UNREAD_BYTES else None

    def advance(self, sequence: Sequence) -> None:
        """One slice, for the sequence that `choose` has just named."""
        image, key = sequence.next_to_encode(), _next_key(sequence)
        assert image is not None and key is not None
        self._job = self._job or (key, SlicedJob(self._program, partial(self.encode, image)))
        _, job = self._job
        if job.advance():
            self._job = None
            self._kept[key] = encoded = job.result()
            if len(encoded.embeddings) != _room(sequence, image):
                raise ValueError(
                    f"A {image.width}x{image.height} image gave {len(encoded.embeddings)} "
                    f"embeddings, but the prompt has room for {_room(sequence, image)}."
                )
            self._hand_out(sequence)

    def place(self, batch: Batch, chunks: list[Chunk]) -> None:
        positions, rows, embeddings = [], [], []
        for chunk, first_row in zip(chunks, batch.row_starts.tolist(), strict=False):
            sequence = chunk.sequence
            images, stop = sequence.spec.images, chunk.start + chunk.rows
            positions.append(self._tower.rope_positions(images, chunk.start, stop))
            for image in images:
                end = image.start + image.length
                if max(chunk.start, image.start) >= min(chunk.stop, end):
                    continue
                tokens = np.array(sequence.tokens[image.start : end])
                places = np.flatnonzero(tokens == tokens[0]) + image.start
                inside = (places >= chunk.start) & (places < chunk.stop)
                encoded = sequence.encoded[image.start]
                rows.append((places[inside] + first_row - chunk.start).astype(np.int32))
                embeddings.append(encoded.embeddings[inside])
                if encoded.token is not None:
                    batch.tokens[rows[-1]] = encoded.token
                for name, values in encoded.inputs.items():
                    batch.inputs[name][rows[-1]] = values[inside]
        batch.rope_positions = np.concatenate(positions, axis=1)
        if rows:
            batch.embedded_rows, batch.embeddings = np.concatenate(rows), np.concatenate(embeddings)

    def encode(self, image: Image, run: Run) -> Encoded:
        patches = self._tower.prepare(image)
        rows = patches.rope_positions.shape[1]
        run(
            Batch(
                tokens=np.zeros(rows, np.int32),
                row_starts=np.array([0, rows], np.int32),
                computed=np.zeros(1, np.int32),
                pages=np.zeros((1, 0), np.int32),
                outputs=np.zeros(0, np.int32),
                rope_positions=patches.rope_positions,
                inputs=patches.inputs,
            )
        )
        return self._tower.finish(image, lambda name: self._program.result(name).copy())

    def _hand_out(self, sequence: Sequence) -> None:
        if sequence.encoded:
            for held in sequence.spec.images:
                if held.start + held.length <= sequence.allocation.computed:
                    sequence.encoded.pop(held.start, None)
        while (key := _next_key(sequence)) and (encoded := self._kept.get(key)):
            image = sequence.next_to_encode()
            assert image is not None
            if len(encoded.embeddings) != _room(sequence, image):
                return  # it is encoded again, and fails then
            sequence.encoded[image.start] = encoded
