"""vLLM's helpers for a script's images. The server never calls them: they reach any URL."""

from __future__ import annotations

import base64
import io
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import PIL.Image

from selfright.api.refused import refuse
from selfright.compat import variables
from selfright.media.pictures import as_rgb
from selfright.protocol.errors import RequestError

ASSETS_URL = "https://vllm-public-assets.s3.us-west-2.amazonaws.com/vision_model_images"
_SILENCE_SECONDS = 30
_MAX_BYTES = 256 * 2**20


def fetch_image(image_url: str, image_io_kwargs: object = None) -> PIL.Image.Image:
    """From an http, https, file or data URL: upright, and in RGB."""
    if image_io_kwargs:
        refuse("image_io_kwargs", "Convert the image that fetch_image returns")
    return as_rgb(PIL.Image.open(io.BytesIO(_read(image_url))), upright=True)


def convert_image_mode(image: PIL.Image.Image, to_mode: str) -> PIL.Image.Image:
    """In RGB, clear parts are white."""
    return as_rgb(image, upright=False) if to_mode == "RGB" else image.convert(to_mode)


def rescale_image_size(image: PIL.Image.Image, size_factor: float) -> PIL.Image.Image:
    width, height = (int(side * size_factor) for side in image.size)
    return image.resize((width, height))


def encode_image_base64(
    image: PIL.Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG"
) -> str:
    file = io.BytesIO()
    (convert_image_mode(image, image_mode) if image_mode else image).save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def encode_image_url(
    image: PIL.Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG"
) -> str:
    data = encode_image_base64(image, image_mode=image_mode, format=format)
    return f"data:image/{format.lower()};base64,{data}"


@dataclass(frozen=True)
class ImageAsset:
    """One of the sample images that vLLM publishes. It is downloaded when it is first read."""

    name: str

    def get_path(self, ext: str) -> Path:
        file = Path(variables.VLLM_ASSETS_CACHE, "vllm_public_assets", f"{self.name}.{ext}")
        if not file.exists():
            data = _read(f"{ASSETS_URL}/{file.name}")
            file.parent.mkdir(parents=True, exist_ok=True)
            partial = file.with_name(f"{file.name}.partial")
            partial.write_bytes(data)
            partial.replace(file)
        return file

    def read_bytes(self, ext: str) -> bytes:
        return self.get_path(ext).read_bytes()

    def pil_image_ext(self, ext: str) -> PIL.Image.Image:
        return PIL.Image.open(io.BytesIO(self.read_bytes(ext)))

    @property
    def pil_image(self) -> PIL.Image.Image:
        return self.pil_image_ext("jpg")


def _read(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
            data: bytes = response.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise RequestError(f"The image {url[:200]} cannot be read: {error}.") from None
    if len(data) > _MAX_BYTES:
        raise RequestError(f"The image {url[:200]} is larger than the limit of 256 MiB.")
    return data
