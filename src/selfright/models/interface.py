"""What the engine asks of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from selfright.models.pooling.pooler import Pooler
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Ints
from selfright.protocol.image_geometry import ImageGeometry
from selfright.protocol.messages import Image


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

    def forward(self, ops: Ops) -> Tensor:
        """The logits of the rows that the batch wants results for; with a pooler, their states."""
