"""How a model whose prompt holds sound turns it into tokens. Its tower states this."""

from __future__ import annotations

from typing import ClassVar

import msgspec


class SoundGeometry(msgspec.Struct, frozen=True, kw_only=True):
    """Frames are taken in runs, and `stride` of a run's frames, or its last few, make a token."""

    whole: ClassVar[bool] = False  # as for an image: in the language model, none sees a later one

    placeholder: int
    shortest: int  # samples, to which a sound is padded
    longest: int
    hop: int  # samples for each frame
    run: int
    stride: int

    @property
    def max_tokens(self) -> int:
        return self.tokens(self.longest)

    def tokens(self, samples: int) -> int:
        runs, rest = divmod(max(samples, self.shortest) // self.hop, self.run)
        return runs * -(-self.run // self.stride) + -(-rest // self.stride)
