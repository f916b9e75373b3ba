"""Opens and decodes one picture, within the server's limits."""

from __future__ import annotations

import io
import re
from itertools import islice
from typing import TYPE_CHECKING

from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import RequestError
from selfright.protocol.image_geometry import MAX_ASPECT_RATIO

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# Each scan of a JPEG is a pass over all its pixels, and may take a few bytes. Encoders write ten.
_MOST_SCANS = 100
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")


def open_picture(source: object, config: EngineConfig) -> Picture:
    """From a URL, a file's bytes, a PIL image or a uint8 array. Only its header is read."""
    picture = _open(source, config)
    (width, height), limit = picture.size, config.max_image_pixels
    if width * height > limit:
        raise RequestError(
            f"it has {width} x {height} pixels, and the limit is {limit:,} (--max-image-pixels)"
        )
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"it has {width} x {height} pixels, and neither side may be empty or over "
            f"{MAX_ASPECT_RATIO} times the other"
        )
    return picture


def decoded(picture: Picture, source: object) -> Picture:
    try:
        is_animation = picture is not source and getattr(picture, "is_animated", False)
        picture = as_rgb(picture, upright=picture is not source)
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError(f"it is damaged ({error})") from None
    if is_animation:
        raise RequestError("it is an animation. Send the frames that matter as images")
    return picture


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

    if data.startswith(b"\xff\xd8") and any(islice(_SCAN_HEADER.finditer(data), _MOST_SCANS, None)):
        raise RequestError(f"it is a JPEG of more than {_MOST_SCANS} scans")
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
