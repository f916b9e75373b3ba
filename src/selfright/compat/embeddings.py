"""Embeddings as base64, to a server and from it."""

from __future__ import annotations

import base64
from io import BytesIO
from typing import Any

import numpy as np

EMBED_DTYPES: dict[str, np.dtype[Any]] = {"float32": np.dtype("f4"), "float16": np.dtype("f2")}
_BYTE_ORDERS: dict[str, Any] = {"native": "=", "big": ">", "little": "<"}
ENDIANNESS = tuple(_BYTE_ORDERS)


def binary2tensor(binary: bytes, shape: tuple[int, ...], embed_dtype: str, endianness: str) -> Any:
    """A torch tensor, so it needs PyTorch."""
    import torch

    if embed_dtype not in EMBED_DTYPES or endianness not in ENDIANNESS:
        raise ValueError(
            f"embed_dtype must be one of {', '.join(EMBED_DTYPES)}, and endianness one of "
            f"{', '.join(ENDIANNESS)}; got {embed_dtype!r} and {endianness!r}."
        )
    native = EMBED_DTYPES[embed_dtype]
    sent = np.frombuffer(binary, native.newbyteorder(_BYTE_ORDERS[endianness]))
    return torch.from_numpy(sent.astype(native).reshape(shape))


def tensor2base64(x: Any) -> str:
    import torch

    torch.save(x, saved := BytesIO())
    return base64.b64encode(saved.getvalue()).decode()
