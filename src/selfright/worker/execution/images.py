"""Runs the vision tower, and puts its embeddings and rope positions into a step."""

from __future__ import annotations

import numpy as np
from cachetools import LRUCache

from selfright.backends.interface import Batch, Program
from selfright.models.interface import VisionTower
from selfright.ops.matrices import Floats
from selfright.protocol.messages import Image
from selfright.worker.scheduling.sequence import Chunk

_KEPT_BYTES = 64 << 20

Span = tuple[int, Floats]  # a chunk's first row that an image covers, and the embeddings from there


class ImageEncoder:
    """Recent embeddings are kept, since an image spans chunks and is shared by choices."""

    def __init__(self, tower: VisionTower, program: Program) -> None:
        self._tower = tower
        self._program = program
        # One that is larger than the limit is still kept, alone.
        self._kept = LRUCache[object, Floats](_KEPT_BYTES, lambda x: min(x.nbytes, _KEPT_BYTES))

    def forget(self) -> None:
        self._kept.clear()

    def warm_up(self) -> None:
        self.encode(self._tower.blank_image())

    def spans(self, chunk: Chunk) -> list[Span]:
        spec, spans = chunk.sequence.spec, []
        for image in spec.images:
            start, stop = max(chunk.start, image.start), min(chunk.stop, image.start + image.length)
            if start < stop:
                rows = self._embed(image, spec.cache_salt)[start - image.start : stop - image.start]
                spans.append((start - chunk.start, rows))
        return spans

    def place(self, batch: Batch, chunks: list[Chunk], spans: dict[Chunk, list[Span]]) -> None:
        """`spans` has an entry for each chunk of a sequence with images."""
        positions, rows, embeddings = [], [], []
        for chunk, first_row in zip(chunks, batch.row_starts.tolist(), strict=False):
            images, stop = chunk.sequence.spec.images, chunk.start + chunk.rows
            if images:
                positions.append(self._tower.rope_positions(images, chunk.start, stop))
            else:
                positions.append(np.tile(np.arange(chunk.start, stop, dtype=np.int32), (3, 1)))
            for offset, values in spans.get(chunk, ()):
                rows.append(np.arange(len(values), dtype=np.int32) + (first_row + offset))
                embeddings.append(values)
        batch.rope_positions = np.concatenate(positions, axis=1)
        if rows:
            batch.embedded_rows, batch.embeddings = np.concatenate(rows), np.concatenate(embeddings)

    def encode(self, image: Image) -> Floats:
        patches = self._tower.prepare(image)
        rows = patches.rope_positions.shape[1]
        self._program.run(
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
        embeddings = self._program.result().copy()
        if len(embeddings) != image.length:
            raise ValueError(
                f"A {image.width}x{image.height} image gave {len(embeddings)} embeddings, "
                f"but the prompt has room for {image.length}."
            )
        return embeddings

    def _embed(self, image: Image, salt: str | None) -> Floats:
        key, kept = (salt, image.digest, image.height, image.width), self._kept
        if key not in kept:
            kept[key] = self.encode(image)
        return kept[key]
