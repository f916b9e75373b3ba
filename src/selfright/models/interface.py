"""What the engine asks of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from selfright.models.pooling.pooler import Pooler
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Ints
from selfright.protocol.image_geometry import AnyGeometry
from selfright.protocol.messages import Image
from selfright.protocol.sound_geometry import SoundGeometry


class StepTokens(NamedTuple):
    """A step's rows. Sequence s owns those from row_starts[s] to row_starts[s + 1]."""

    ids: Ints
    positions: Ints  # in their sequences
    types: Ints  # 1 in the second text of a pair
    row_starts: Ints


# Gives [rows, width]. A decoder's must make each row from that token alone, or chunking would show.
TokenInput = Callable[[StepTokens], Floats]
Outputs = Tensor | Mapping[str, Tensor]


def constant_input(*values: float) -> TokenInput:
    row = np.array(values, np.float32)
    return lambda tokens: np.tile(row, (len(tokens.ids), 1))


class Patches(NamedTuple):
    """One image, as the rows of one sequence of a batch."""

    inputs: dict[str, Floats]  # each [rows, width]
    rope_positions: Ints  # [3, rows]


class Encoded(NamedTuple):
    """One image, with a row for each token that it stands for."""

    embeddings: Floats
    inputs: dict[str, Floats]  # these replace its rows of the model's token inputs
    token: int | None = None  # stands in for its own, for a model that looks up a second table

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in (self.embeddings, *self.inputs.values()))


class VisionTower(Protocol):
    """Or a tower for sound, which goes the way of images."""

    @property
    def geometry(self) -> AnyGeometry | SoundGeometry:
        """It is sent to the front end, which knows nothing else about the tower."""

    @property
    def max_rows(self) -> int:
        """The most rows that `prepare` gives for an image that the front end admits."""

    def blank_image(self) -> Image:
        """An image of one token, at the start of a prompt: for warming up."""

    def prepare(self, image: Image) -> Patches: ...

    def forward(self, ops: Ops) -> Outputs:
        """Nothing is cached."""

    def finish(self, image: Image, result: Callable[[str | None], Floats]) -> Encoded:
        """`result` gives a copy of an output of `forward`: with None, the first."""

    def rope_positions(self, images: Sequence[Image], start: int, stop: int) -> Ints:
        """[3, stop - start]: where tokens [start, stop) of a sequence with these images lie."""


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def vision(self) -> VisionTower | None: ...

    @property
    def pooler(self) -> Pooler | None: ...

    @property
    def token_inputs(self) -> Mapping[str, TokenInput]:
        """What `ops.input` gives under each name, beside the ids that `ops.embed` reads."""

    def forward(self, ops: Ops) -> Outputs:
        """The logits of the rows that the batch wants results for; with a pooler, their states.

        Of several named outputs, they are the first.
        """
