"""Takes a request's images: checks them, resizes them, and gives each its place in the prompt."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from selfright.media.image_request import ImageRequest
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import RequestError
from selfright.protocol.image_geometry import MAX_ASPECT_RATIO, ImageGeometry
from selfright.protocol.messages import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_PARAM = "image"


class ImageInputs:
    def __init__(self, config: EngineConfig, geometry: ImageGeometry | None) -> None:
        self._config = config
        self._geometry = geometry

    def attach(
        self,
        token_ids: list[int],
        sources: Sequence[object],
        max_model_len: int,
        max_pixels: int | None = None,
    ) -> tuple[list[int], list[Image]]:
        """The prompt, with each placeholder repeated once for each of its image's tokens.

        A source is a URL, a file's bytes, a PIL image or a uint8 array, alone or in an
        ImageRequest. This blocks, to fetch and decode them.
        """
        if not sources:
            return token_ids, []
        geometry = self._admit(len(sources)).within(max_pixels)
        places = [at for at, token in enumerate(token_ids) if token == geometry.placeholder]
        if len(places) != len(sources):
            raise RequestError(
                f"The request has {len(sources)} image(s), but its prompt has {len(places)} image "
                f"placeholder(s) (token {geometry.placeholder}). Each image needs exactly one.",
                _PARAM,
            )
        tokens = list(token_ids)
        images: list[Image] = []
        for number, (place, source) in enumerate(zip(places, sources, strict=True), start=1):
            start = place + len(tokens) - len(token_ids)
            try:
                image = self._load(source, geometry, start, len(tokens) - 1, max_model_len)
            except RequestError as error:
                raise RequestError(f"Image {number}: {error}.", _PARAM, error.code) from None
            tokens[start : start + 1] = [geometry.placeholder] * image.length
            images.append(image)
        return tokens, images

    def _admit(self, count: int) -> ImageGeometry:
        if self._geometry is None:
            how = "with --language-model-only" if self._config.language_model_only else "on text"
            raise RequestError(f"This model takes no images: it runs {how}.", _PARAM)
        if count > self._config.max_images_per_prompt:
            raise RequestError(
                f"The request has {count} images, and the limit is "
                f"{self._config.max_images_per_prompt} (--limit-mm-per-prompt).",
                _PARAM,
            )
        return self._geometry

    def _load(
        self, source: object, geometry: ImageGeometry, start: int, others: int, context: int
    ) -> Image:
        """Whatever can be refused from the header is refused before any pixel is decoded."""
        if isinstance(source, ImageRequest):
            source, geometry = source.source, geometry.within(source.max_pixels)
        picture = _open(source, self._config)
        self._check_shape(*picture.size)
        rows, columns = geometry.grid(*geometry.fit(picture.height, picture.width))
        if others + rows * columns > context:
            raise RequestError(
                f"it takes {rows * columns} tokens, which brings the prompt to "
                f"{others + rows * columns}, and the model's context is {context}. "
                'Send a smaller image, or set its detail to "low"',
                code="context_length_exceeded",
            )
        try:
            is_animation = picture is not source and getattr(picture, "is_animated", False)
            picture = as_rgb(picture, upright=picture is not source)
        except Exception as error:  # Pillow's decoders raise many kinds
            raise RequestError(f"it is damaged ({error})") from None
        if is_animation:
            raise RequestError("it is an animation. Send the frames that matter as images")
        height, width = geometry.fit(picture.height, picture.width)
        pixels = picture.resize((width, height), geometry.resample).tobytes()
        digest = hashlib.sha256(f"{height}x{width}:".encode() + pixels).digest()
        return Image(start, rows * columns, height, width, pixels, digest)

    def _check_shape(self, width: int, height: int) -> None:
        limit = self._config.max_image_pixels
        if width * height > limit:
            raise RequestError(
                f"it has {width} x {height} pixels, and the limit is {limit:,} (--max-image-pixels)"
            )
        if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
            raise RequestError(
                f"it has {width} x {height} pixels, and neither side may be empty or over "
                f"{MAX_ASPECT_RATIO} times the other"
            )


def _open(source: object, config: EngineConfig) -> Picture:
    import numpy as np
    import PIL.Image

    from selfright.media.image_sources import check_size, read_url

    if isinstance(source, PIL.Image.Image):
        return source
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,)) or source.ndim < 2:
            raise RequestError("an array must be uint8, and [height, width] or [..., 3 or 4]")
        return PIL.Image.fromarray(source)
    if isinstance(source, str):
        return _read_header(read_url(source, config))
    if isinstance(source, bytes):
        check_size(len(source), config)
        return _read_header(source)
    raise RequestError(
        f"it must be a PIL image, an array, bytes or a URL, not {type(source).__name__}"
    )


def _read_header(data: bytes) -> Picture:
    # Not Image.open: it knows formats that run other programs, and warns by a limit of its own.
    from PIL.BmpImagePlugin import BmpImageFile
    from PIL.GifImagePlugin import GifImageFile
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile
    from PIL.WebPImagePlugin import WebPImageFile

    for reader in (PngImageFile, JpegImageFile, GifImageFile, BmpImageFile, WebPImageFile):
        try:
            return reader(io.BytesIO(data))
        except Exception:  # another format, or a damaged header
            continue
    raise RequestError("it is not a PNG, JPEG, GIF, BMP or WebP file, or it is damaged")


def as_rgb(picture: Picture, upright: bool) -> Picture:
    """As transformers does it: files are turned as their EXIF says, and clear parts are white."""
    import PIL.Image
    import PIL.ImageOps

    if upright:
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):  # converting would turn all but the darkest 1/256 white
        picture = picture.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
