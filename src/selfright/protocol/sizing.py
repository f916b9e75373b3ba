"""What a model will take, as the child that measures it tells the front end."""

from __future__ import annotations

from typing import Literal

import msgspec

Purpose = Literal["generate", "pool", "transcribe"]


class Sizing(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes are values for `EngineConfig.memory_limit_bytes`."""

    least_bytes: int  # with a cache for one whole context, or the one that an option names
    most_bytes: int  # with the cache that it would have alone
    context: int
    purpose: Purpose
    takes_images: bool
