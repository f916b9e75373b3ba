"""The sizes in which a model takes images. Its encoder states them, and the front end resizes."""

from __future__ import annotations

import math

import msgspec
from msgspec.structs import replace

MAX_ASPECT_RATIO = 200


class ImageGeometry(msgspec.Struct, frozen=True):
    """A token stands for `merge` by `merge` patches, each `patch` pixels square."""

    placeholder: int  # the token that a prompt holds in an image's place
    patch: int
    merge: int
    min_pixels: int
    max_pixels: int
    resample: int  # one of Pillow's filters

    @property
    def max_tokens(self) -> int:
        """An upper bound. Rounding a thin image's sides to whole tokens can pass `max_pixels`."""
        area = (self.patch * self.merge) ** 2
        least, most = self.min_pixels / area, self.max_pixels / area
        longest = math.sqrt(MAX_ASPECT_RATIO) + 1  # both sides together, of an image of area 1
        return math.ceil(max(most, longest * most**0.5, least + longest * least**0.5 + 1))

    def within(self, pixels: int | None) -> ImageGeometry:
        most = min(self.max_pixels, pixels or self.max_pixels)
        return replace(self, max_pixels=most, min_pixels=min(self.min_pixels, most))

    def fit(self, height: int, width: int) -> tuple[int, int]:
        """The nearest size of whole tokens that keeps the shape and has an area in range."""
        side = self.patch * self.merge
        rows, columns = round(height / side), round(width / side)
        area = rows * columns * side**2
        if area > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(n / shrink / side)) for n in (height, width))
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(n * grow / side) for n in (height, width))
        return rows * side, columns * side

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens in an image of a fitted size."""
        side = self.patch * self.merge
        return height // side, width // side
