"""Prompts that bring some or all of their own embeddings."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from selfright.ops.matrices import Floats
from selfright.protocol.errors import RequestError
from selfright.protocol.messages import SuppliedRows

FIELD = "prompt_embeds"


class EmbeddedPrompt:
    """Runs of token ids and of embeddings. In `tokens`, -1 - k stands for the k-th embedding.

    So truncating a prompt, or making room for its images, moves the embeddings along with it.
    """

    def __init__(self, runs: Iterable[list[int] | Floats]) -> None:
        self.tokens: list[int] = []
        self._blocks: list[Floats] = []
        count = 0
        for run in runs:
            if isinstance(run, list):
                self.tokens += run
            else:
                self.tokens += range(-1 - count, -1 - (count := count + len(run)), -1)
                self._blocks.append(run)

    def check(self, width: int) -> None:
        for block in self._blocks:
            if block.shape[1] != width:
                raise RequestError(
                    f"{FIELD} has rows of {block.shape[1]}; this model's have {width}.", FIELD
                )
            if not np.isfinite(block).all():
                raise RequestError(f"{FIELD} holds a NaN or an infinity.", FIELD)

    def take(self, tokens: list[int]) -> tuple[list[int], SuppliedRows]:
        """What is left of `tokens`, with 0 for each embedding; and those embeddings."""
        positions = [at for at, token in enumerate(tokens) if token < 0]
        rows = np.concatenate(self._blocks)[[-1 - tokens[at] for at in positions]]
        return [max(token, 0) for token in tokens], SuppliedRows(positions, rows.tobytes())


def as_rows(given: Any) -> Floats:
    """A torch tensor or an array, of [tokens, width] or with a batch of one around that."""
    if hasattr(given, "is_floating_point") and given.is_floating_point():
        given = given.detach().float().cpu().numpy()
    if not isinstance(given, np.ndarray) or given.dtype.kind != "f":
        raise RequestError(f"{FIELD} must be a tensor of floats.", FIELD)
    rows = given[0] if given.ndim == 3 and len(given) == 1 else given
    if rows.ndim != 2 or not rows.size:
        raise RequestError(
            f"{FIELD} must have the shape [tokens, width]; got {list(given.shape)}.", FIELD
        )
    with np.errstate(over="ignore"):  # `check` refuses the infinity
        return rows.astype(np.float32)


def salt_with(salt: str | None, supplied: SuppliedRows) -> str:
    """The cache knows a prompt by its ids, which say nothing of these rows."""
    digest = hashlib.sha256(repr((salt, supplied.positions)).encode())
    digest.update(supplied.rows)
    return f"{FIELD}:{digest.hexdigest()}"
