"""Random pictures, in the forms that clients send them in."""

import base64
import io

import numpy as np
import PIL.Image


def picture(height, width, mode="RGB"):
    pixels = np.random.default_rng([height, width]).integers(0, 256, (height, width, 4), np.uint8)
    return PIL.Image.fromarray(pixels if mode == "RGBA" else pixels[..., :3]).convert(mode)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()
