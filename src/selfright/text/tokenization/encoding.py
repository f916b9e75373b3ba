"""What calling a tokenizer returns: ids and masks, padded and as tensors if asked."""

from __future__ import annotations

import importlib
from typing import Any


class BatchEncoding(dict[str, Any]):
    """A dict whose entries are also attributes, as in transformers."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def as_tensors(self, kind: str) -> BatchEncoding:
        makers = {"np": ("numpy", "array"), "pt": ("torch", "tensor")}
        if kind not in makers:
            raise ValueError(f"return_tensors must be 'np' or 'pt'; got {kind!r}.")
        module, function = makers[kind]
        make = getattr(importlib.import_module(module), function)
        return BatchEncoding({name: make(rows) for name, rows in self.items()})


def pad_batch(
    rows: list[list[int]], padding: bool | str, max_length: int, pad_id: int | None, side: str
) -> BatchEncoding:
    if padding in (False, "do_not_pad"):
        return BatchEncoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])
    if padding not in (True, "longest", "max_length"):
        raise ValueError(f"padding must be a bool, 'longest' or 'max_length'; got {padding!r}.")
    if pad_id is None:
        raise ValueError("This tokenizer has no pad_token. Set one: tokenizer.pad_token = ...")
    width = max_length if padding == "max_length" else max(map(len, rows), default=0)

    def padded(row: list[int], filler: int) -> list[int]:
        fill = [filler] * (width - len(row))
        return fill + row if side == "left" else row + fill

    return BatchEncoding(
        input_ids=[padded(row, pad_id) for row in rows],
        attention_mask=[padded([1] * len(row), 0) for row in rows],
    )
