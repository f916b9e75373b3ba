"""Tokenizes a long list of texts on several threads, a little ahead of whoever checks them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from selfright.system.host import cpu_budget

if TYPE_CHECKING:
    import tokenizers

_TEXTS_A_TASK = 16
_MOST_THREADS = 8  # the checks, on one thread, take a third as long as the tokenizing
_LONGEST = 16384  # characters. The time that a longer text takes must be bounded by cutting it.


class TokenizedText(str):
    """A text with the tokens of `prefix` and itself, and no special ones. They serve once."""

    prefix: str
    encoding: tokenizers.Encoding


def tokenized_ahead(
    backend: tokenizers.Tokenizer, prompts: Sequence[Any], prefix: str
) -> Iterator[Any]:
    """The prompts in order, with plain texts as TokenizedText where that saves time."""
    if len(prompts) < 2 * _TEXTS_A_TASK or (threads := min(cpu_budget().value, _MOST_THREADS)) == 1:
        yield from prompts
        return
    with ThreadPoolExecutor(threads, "tokenize") as pool:
        tasks: deque[Future[Sequence[Any]]] = deque()
        for first in range(0, len(prompts), _TEXTS_A_TASK):
            part = prompts[first : first + _TEXTS_A_TASK]
            try:
                tasks.append(pool.submit(_tokenize, backend, list(part), prefix))
            except RuntimeError:  # no thread can be had, as once the main one has returned
                tasks.append(Future())
                tasks[-1].set_result(part)
            if len(tasks) > 2 * threads:
                yield from tasks.popleft().result()
        for task in tasks:
            yield from task.result()


def _tokenize(backend: tokenizers.Tokenizer, prompts: list[Any], prefix: str) -> list[Any]:
    places = [at for at, each in enumerate(prompts) if type(each) is str and len(each) <= _LONGEST]
    try:
        texts = [prefix + prompts[at] for at in places]
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    except Exception:  # each is then tokenized in its turn, and an error names its own prompt
        return prompts
    for at, encoding in zip(places, encodings, strict=True):
        prompts[at] = text = TokenizedText(prompts[at])
        text.prefix, text.encoding = prefix, encoding
    return prompts
