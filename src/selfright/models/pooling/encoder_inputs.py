"""What an encoder adds to each row, beside the embeddings of its token and of its place."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from selfright.ops.matrices import Floats, Ints, Matrix


@dataclass(frozen=True)
class EncoderInputs:
    token_types: Matrix
    positions: Matrix
    # RoBERTa's pad token, which a text may spell. Its position is its id, and it is not counted.
    padding: int | None

    def rows(self, tokens: Ints, types: Ints, row_starts: Ints) -> Floats:
        """`types` is 1 in the second text of a pair. A step holds whole sequences."""
        # RoBERTa has one type, whatever its tokenizer marks.
        rows = self._type_table.take(types, axis=0, mode="clip")
        if self.padding is not None and self.padding in tokens:
            for start, stop in pairwise(row_starts.tolist()):
                counted = tokens[start:stop] != self.padding
                right = self.padding + np.cumsum(counted) * counted
                added = self.padding + np.arange(1, stop - start + 1)
                rows[start:stop] += self._position_table[right] - self._position_table[added]
        return rows

    @cached_property
    def _type_table(self) -> Floats:
        return self.token_types.decode()

    @cached_property
    def _position_table(self) -> Floats:
        return self.positions.decode()
