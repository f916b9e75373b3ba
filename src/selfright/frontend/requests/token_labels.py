"""Token classification: which characters each token covers, and the entities that they spell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from selfright.outputs import Entity
from selfright.text.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from selfright.ops.matrices import Floats

_SPARE_TOKENS = 16  # near a cut, a text may be tokenized otherwise than it is whole
_OUTSIDE = "O"


@dataclass(frozen=True)
class TokenPlaces:
    text: str
    labels: Sequence[str]
    offsets: list[tuple[int, int] | None]  # None for a token that the tokenizer added
    words: list[int | None]

    def entities(self, scores: Floats) -> list[Entity]:
        """A word takes its first token's label. Neighbours of one kind join, unless one begins."""
        found: list[Entity] = []
        kind, word, count = _OUTSIDE, None, 0
        for offset, own_word, row in zip(self.offsets, self.words, scores, strict=True):
            if offset is None:
                continue
            if own_word is None or own_word != word:
                word, label, score = own_word, self.labels[row.argmax()], float(row.max())
                before, kind = kind, label[2:] if label.startswith(("B-", "I-")) else label
                if kind != _OUTSIDE and (kind != before or label.startswith("B-")):
                    found.append(Entity(kind, score, *offset, ""))
                    count = 1
                elif kind != _OUTSIDE:
                    count += 1
                    found[-1].score += (score - found[-1].score) / count
            if kind != _OUTSIDE:
                found[-1].end = offset[1]
        for entity in found:  # some tokenizers count the space before a word
            entity.text = self.text[entity.start : entity.end].lstrip()
            entity.start = entity.end - len(entity.text)
        return found


def find_places(
    tokenizer: Tokenizer, text: str, ids: list[int], labels: Sequence[str]
) -> TokenPlaces | None:
    """`ids` may have been cut at either end. None if they hold more than the text's own tokens."""
    backend = tokenizer.backend_tokenizer
    added = backend.encode("a").special_tokens_mask
    frames = dict.fromkeys([(added.index(0), added[::-1].index(0)), (0, 0)])
    for side in ("right", "left"):
        part = tokenizer.cut_text(text, len(ids) + _SPARE_TOKENS, side, "prompt")
        shift = len(text) - len(part) if side == "left" else 0
        encoding = backend.encode(part, add_special_tokens=False)
        # Where a text fits either way, the longer reading is right.
        for before, after in sorted(frames):
            own = ids[before : len(ids) - after]
            first = max(len(encoding.ids) - len(own), 0) if side == "left" else 0
            kept = slice(first, first + len(own))
            if encoding.ids[kept] == own:
                offsets = [(start + shift, end + shift) for start, end in encoding.offsets[kept]]
                return TokenPlaces(
                    text,
                    labels,
                    [*[None] * before, *offsets, *[None] * after],
                    [*[None] * before, *encoding.word_ids[kept], *[None] * after],
                )
    return None
