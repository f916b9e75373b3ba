"""How a model wants its images: their size in tokens, and the scale of their values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec

from selfright.protocol.errors import CheckpointError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_ASPECT_RATIO = 200

_Side = Annotated[int, msgspec.Meta(ge=1, le=256)]
_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**28)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Parsed = TypeVar("_Parsed")


class _Tower(msgspec.Struct):
    patch_size: _Side
    spatial_merge_size: _Side


class _Model(msgspec.Struct):
    vision_config: _Tower
    image_token_id: int = 248056
    # Not in any checkpoint: these let --hf-overrides trade detail for speed.
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None


class _Size(msgspec.Struct, frozen=True):
    # Areas, in spite of their names.
    shortest_edge: _Pixels = 2**16
    longest_edge: _Pixels = 2**24


class _Processor(msgspec.Struct):
    """The defaults are those that Qwen3.5 is published with."""

    size: _Size = _Size()
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[_Positive, _Positive, _Positive] = (0.5, 0.5, 0.5)
    rescale_factor: _Positive = 1 / 255
    resample: Literal[0, 1, 2, 3, 4, 5] = 3  # Pillow's filters; 3 is bicubic
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True


class _Processors(msgspec.Struct):
    image_processor: _Processor | None = None


def takes_images(model_config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint has a vision tower of the kind that Selfright runs."""
    qwen = str(model_config.get("model_type")).startswith("qwen3_5")
    return qwen and bool(model_config.get("vision_config"))


@dataclass(frozen=True)
class ImageGeometry:
    """A token stands for `merge` by `merge` patches, each `patch` pixels square."""

    placeholder: int  # the token that a prompt holds in an image's place
    patch: int
    merge: int
    min_pixels: int
    max_pixels: int
    resample: int
    gains: tuple[float, ...]  # a channel's value is its byte * gain + offset
    offsets: tuple[float, ...]

    @classmethod
    def load(cls, folder: str | Path, model_config: Mapping[str, Any]) -> ImageGeometry:
        model = _parse("config.json", msgspec.json.encode(model_config), _Model)
        processor = _load_processor(Path(folder))
        most = model.max_pixels or processor.max_pixels or processor.size.longest_edge
        least = model.min_pixels or processor.min_pixels or processor.size.shortest_edge
        rescale = processor.rescale_factor if processor.do_rescale else 1.0
        means = processor.image_mean if processor.do_normalize else (0.0, 0.0, 0.0)
        deviations = processor.image_std if processor.do_normalize else (1.0, 1.0, 1.0)
        return cls(
            placeholder=model.image_token_id,
            patch=model.vision_config.patch_size,
            merge=model.vision_config.spatial_merge_size,
            min_pixels=min(least, most),
            max_pixels=most,
            resample=processor.resample,
            gains=tuple(rescale / deviation for deviation in deviations),
            offsets=tuple(-mean / std for mean, std in zip(means, deviations, strict=True)),
        )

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

    def normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """`pixels` has the channels as its last axis."""
        values = pixels.astype("float32")
        values *= self.gains
        values += self.offsets
        return values


def _load_processor(folder: Path) -> _Processor:
    processor = None
    if (file := folder / "processor_config.json").is_file():
        processor = _parse(str(file), file.read_bytes(), _Processors).image_processor
    if processor is None and (file := folder / "preprocessor_config.json").is_file():
        processor = _parse(str(file), file.read_bytes(), _Processor)
    if processor is not None and not processor.do_resize:
        raise CheckpointError(f"In {file}, do_resize is false: Selfright always resizes images.")
    return processor or _Processor()


def _parse(file: str, text: bytes, kind: type[_Parsed]) -> _Parsed:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise CheckpointError(f"The image settings in {file} are invalid: {error}.") from None
