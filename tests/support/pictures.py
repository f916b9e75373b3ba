"""Random pictures, in the forms that clients send them in."""

import base64
import hashlib
import io
import random

import numpy as np
import PIL.Image

from selfright.protocol.messages import Image


def picture(height, width, mode="RGB"):
    pixels = np.random.default_rng([height, width]).integers(0, 256, (height, width, 4), np.uint8)
    return PIL.Image.fromarray(pixels if mode == "RGBA" else pixels[..., :3]).convert(mode)


def tile(seed, start, rows, columns, side=32, whole=False):
    """As the worker gets it: so many tokens, each `side` pixels square."""
    pixels = random.Random(seed).randbytes(rows * side * columns * side * 3)
    digest = hashlib.sha256(pixels).digest()
    return Image(start, rows * columns, rows * side, columns * side, pixels, digest, whole)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()
