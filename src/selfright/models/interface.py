"""What the engine asks of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from selfright.models.pooling.pooler import Pooler
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Ints
from selfright.protocol.image_geometry import ImageGeometry
from selfright.protocol.messages import Image


class StepTokens(NamedTuple):
    """A step's rows. Sequence s owns those from row_starts[s] to row_starts[s + 1]."""

    ids: Ints
    positions: Ints  # in their sequences
    types: Ints  # 1 in the second text of a pair
    row_starts: Ints


# Gives [rows, width]. A decoder's must make each row from that token alone, or chunking would show.
TokenInput = Callable[[StepTokens], Floats]
Outputs = Tensor | Mapping[str, Tensor]


class Patches(NamedTuple):
    """One image, as the rows of one sequence of a batch."""

    inputs: dict[str, Floats]  # each [rows, width]
    rope_positions: Ints  # [3, rows]


class VisionTower(Protocol):
    @property
    def geometry(self) -> ImageGeometry:
        """It is sent to the front end, which knows nothing else about the tower."""

    @property
    def max_rows(self) -> int:
        """The most rows that `prepare` gives for an image that the front end admits."""

    def blank_image(self) -> Image:
        """An image of one token, at the start of a prompt: for warming up."""

    def prepare(self, image: Image) -> Patches: ...

    def forward(self, ops: Ops) -> Tensor:
        """The embeddings of the image's `length` prompt tokens. Nothing is cached."""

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
