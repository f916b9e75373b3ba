"""What a request may say about the size of its images."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from selfright.protocol import checks
from selfright.protocol.errors import RequestError

LOW_DETAIL_PIXELS = 512 * 512  # what OpenAI's detail "low" stands for


@dataclass(frozen=True)
class ImageRequest:
    source: Any
    max_pixels: int  # it shrinks the image; the server's own area stays the ceiling


def pixel_count(value: Any, param: str) -> int | None:
    return None if value is None else checks.integer(param, value, 1)


def read_processor_options(options: Any) -> int | None:
    """The max_pixels of a request's mm_processor_kwargs."""
    if not isinstance(options, Mapping | None) or (options or {}).keys() - {"max_pixels"}:
        raise RequestError(
            f"Here, mm_processor_kwargs takes only max_pixels; got {checks.shown(options)}.",
            "mm_processor_kwargs",
        )
    return pixel_count((options or {}).get("max_pixels"), "mm_processor_kwargs.max_pixels")
