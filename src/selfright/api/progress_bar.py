"""The bar that LLM shows while it works through prompts."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from selfright.system import streams

UseTqdm = bool | Callable[..., Any]  # or a stand-in for tqdm, such as a partial of it


class ProgressBar:
    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._started = time.monotonic()
        self._read = self._written = 0

    def advance(self, prompts: int, prompt_tokens: int = 0, output_tokens: int = 0) -> None:
        if self._bar is None:
            return
        self._read += prompt_tokens
        self._written += output_tokens
        if self._read:
            seconds = time.monotonic() - self._started
            self._bar.postfix = (
                f"in: {self._read / seconds:.0f} tok/s, out: {self._written / seconds:.1f} tok/s"
            )
        self._bar.update(prompts)


@contextmanager
def progress_bar(use_tqdm: UseTqdm, prompts: int) -> Iterator[ProgressBar]:
    with open_bar(use_tqdm, total=prompts, desc="Processed prompts", unit="prompt") as bar:
        yield ProgressBar(bar)


@contextmanager
def open_bar(use_tqdm: UseTqdm, **options: Any) -> Iterator[Any]:
    """None if no bar is wanted."""
    if not use_tqdm:
        yield None
        return
    bar = (use_tqdm if callable(use_tqdm) else _tqdm)(**options, dynamic_ncols=True)
    try:
        yield bar
    finally:
        bar.close()


def _tqdm(**options: Any) -> Any:
    # Not tqdm.auto, which warns in a notebook that lacks ipywidgets.
    from tqdm import tqdm

    return tqdm(file=streams.stderr(), **options)
