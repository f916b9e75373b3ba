"""Late chunking: a text is read whole, and its tokens' vectors are averaged a run at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from selfright.outputs import LateChunk, LateChunkingMetadata
from selfright.protocol.errors import RequestError
from selfright.text.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from selfright.ops.matrices import Floats


@dataclass(frozen=True)
class LateChunking:
    metadata: LateChunkingMetadata
    normalizes: bool

    def vectors(self, of_tokens: Floats) -> Floats:
        import numpy as np

        spans = (chunk.token_range for chunk in self.metadata.chunks)
        means = np.array([of_tokens[a:b].mean(axis=0, dtype=np.float64) for a, b in spans])
        if self.normalizes:
            means /= np.maximum(np.sqrt((means * means).sum(axis=1, keepdims=True)), 1e-12)
        return means.astype(np.float32)


def find_chunks(
    tokenizer: Tokenizer, prompt: str, text: str, ids: list[int], size: int
) -> LateChunkingMetadata:
    """`ids` are those of the model's `prompt` and then `text`. Characters count in `text` alone."""
    backend = tokenizer.backend_tokenizer
    encodings = (backend.encode(prompt + text, add_special_tokens=added) for added in (True, False))
    encoding = next((each for each in encodings if each.ids == ids), None)
    if encoding is None:
        raise not_for_late_chunking("a model that puts its input in a chat template")
    offsets = [(max(a - len(prompt), 0), b - len(prompt)) for a, b in encoding.offsets]
    chunks = []
    for start in range(0, len(ids), size):
        spans = [(a, b) for a, b in offsets[start : start + size] if a < b]
        characters = (spans[0][0], spans[-1][1]) if spans else None
        chunks.append(LateChunk((start, min(start + size, len(ids))), characters))
    return LateChunkingMetadata(size, len(ids), chunks)


def not_for_late_chunking(what: str) -> RequestError:
    return RequestError(f"late_chunking_params cannot be used with {what}.", "late_chunking_params")
