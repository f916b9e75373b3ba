"""How to pool: vLLM's names and meanings. None follows --pooler-config, or else the checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, get_args

from selfright.protocol import checks

PoolingTask = Literal["embed", "classify", "score", "token_embed", "token_classify"]


@dataclass
class PoolingParams:
    task: PoolingTask | None = None  # None: the first that the model supports
    dimensions: int | None = None  # keeps that many of an embedding's, before it is normalised
    use_activation: bool | None = None  # normalises an embedding; makes a score a probability
    truncate_prompt_tokens: int | None = None  # the most tokens to keep; -1 keeps what fits
    normalize: bool | None = None  # an older name: it is moved to use_activation
    prompt_name: str | None = None  # one of a sentence-transformers model's prompts
    input_type: str | None = None  # "query" or "document": it picks a prompt too

    def __post_init__(self) -> None:
        if self.task not in (None, *get_args(PoolingTask)):
            raise checks.invalid("task", f"one of {', '.join(get_args(PoolingTask))}", self.task)
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1, 2**31 - 1)
        for name in ("use_activation", "normalize"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.switch(name, getattr(self, name)))
        for name in ("prompt_name", "input_type"):
            if not isinstance(getattr(self, name), str | None):
                raise checks.invalid(name, "a string", getattr(self, name))
        if self.use_activation is None:
            self.use_activation = self.normalize
        self.normalize = None
        self.truncate_prompt_tokens = checks.truncation(self.truncate_prompt_tokens)

    def clone(self) -> PoolingParams:
        """An independent copy, checked afresh: fields may have been assigned since it was made."""
        return replace(self)
