"""Requests for an embedding, a class or a score: how they are checked, and their one output."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from selfright.config import EngineConfig
from selfright.errors import RequestError, RequestFailedError, SelfrightError
from selfright.frontend.prompts import (
    as_sequence,
    checked_tokens,
    empty_prompt,
    need_tokenizer,
    prompt_parts,
    salt_digest,
)
from selfright.frontend.request import Choice, Request
from selfright.inputs import PromptType
from selfright.messages import Pooled, Pooling, Ready, SequenceSpec, Update
from selfright.outputs import PoolingOutput, PoolingRequestOutput
from selfright.pooling_params import PoolingParams
from selfright.sampling_params import SamplingParams
from selfright.text.tokenizer import Tokenizer

# A text is counted up to this many contexts, to say how long it is. Past that it is not read.
_COUNTED_CONTEXTS = 8


@dataclass(slots=True, eq=False, kw_only=True, repr=False)
class PoolingRequest(Request):
    pooling: Pooling
    _pooled: Pooled | None = None

    @property
    def has_output(self) -> bool:
        return self.finished

    def spec(self, id_: int, choice: Choice) -> SequenceSpec:
        return self._prompt_spec(id_, pooling=self.pooling)

    def apply(self, choice: Choice, update: Update, now: float) -> int:
        if update.pooled is not None:
            choice.first_token_at = choice.last_token_at = now
            self._pooled, choice.finish_reason, self._unfinished = update.pooled, "stop", 0
        return 0

    def end(self, error: SelfrightError | None) -> None:
        self.choices[0].finish_reason = "error" if error else "abort"
        self.error = error or RequestFailedError("The request was aborted before it had a result.")
        self._unfinished = 0

    def take(self, raise_error: bool = False) -> PoolingRequestOutput[PoolingOutput] | None:
        if self.error:
            raise self.error
        if self._pooled is None:
            return None
        import numpy as np

        data = np.frombuffer(self._pooled.values, np.float32).reshape(self._pooled.shape).copy()
        self._pooled = None
        return PoolingRequestOutput(
            self.request_id, PoolingOutput(data), self.prompt_token_ids, self._cached_tokens or 0
        )


class PoolingPreparer:
    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        from selfright.models.pooling_spec import pooling_spec
        from selfright.weights.checkpoint import Checkpoint

        spec = pooling_spec(
            Checkpoint(config.model, config.load_format, config.hf_overrides), config
        )
        assert spec is not None, "the worker has pooling tasks"
        self.defaults: dict[str, Any] = {}
        self.probe = PoolingParams()  # the least that can be asked
        self._spec = spec
        self._tokenizer = tokenizer
        self._context = ready.settled.max_model_len
        self._vocab_size = ready.vocab_size

    def check(self, params: object, output_kind: object = None) -> PoolingParams:
        tasks = " and ".join(self._spec.tasks)
        if isinstance(params, SamplingParams):
            raise RequestError(f"This model cannot generate text. Its tasks are {tasks}.", "model")
        if not isinstance(params, PoolingParams):
            raise RequestError(f"Expected PoolingParams; got {reprlib.repr(params)}.")
        params = params.clone()
        if params.task not in (None, *self._spec.tasks):
            raise RequestError(f"This model's tasks are {tasks}, not {params.task}.", "task")
        self._check_dimensions(params.dimensions)
        if (params.truncate_prompt_tokens or 0) > self._context:
            raise RequestError(
                f"truncate_prompt_tokens must be at most the context of {self._context} tokens, "
                f"or -1 for that; got {params.truncate_prompt_tokens}.",
                "truncate_prompt_tokens",
            )
        return params

    def prepare(
        self, prompt: PromptType, params: PoolingParams, add_special_tokens: bool, **common: Any
    ) -> PoolingRequest:
        parts = prompt_parts(prompt, "text_pair")
        given, types = self._tokens(parts, add_special_tokens, params.truncate_prompt_tokens)
        if len(given) > self._context:
            counted = len(given) != _COUNTED_CONTEXTS * self._context
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, but the input has "
                f"{'' if counted else 'at least '}{len(given)}. Shorten it, or set "
                "truncate_prompt_tokens to -1 to have it cut.",
                "prompt",
                "context_length_exceeded",
            )
        whole = params.dimensions == self._spec.width and not self._spec.dimensions
        pooling = Pooling(
            task=params.task or self._spec.tasks[0],
            dimensions=None if whole else params.dimensions,
            activation=params.use_activation,
            token_types=tuple(types) if any(types) else None,
        )
        return PoolingRequest(
            prompt_token_ids=checked_tokens(given, self._vocab_size),
            params=params,
            pooling=pooling,
            cache_salt=salt_digest(parts.get("cache_salt")),
            choices=[Choice(0)],
            **common,
        )

    def encode(self, text: str, add_special_tokens: bool, truncate: int | None) -> list[int]:
        return list(self._tokens({"prompt": text}, add_special_tokens, truncate)[0])

    def _tokens(
        self, parts: Mapping[str, Any], add_special_tokens: bool, truncate: int | None
    ) -> tuple[Sequence[Any], Sequence[int]]:
        """The ids, cut at their end if that is asked for, and a pair's token types."""
        kept = self._context if truncate == -1 else truncate
        second = parts.get("text_pair")
        has_ids = parts.get("prompt_token_ids") is not None
        if second is not None and (has_ids or not isinstance(second, str)):
            raise RequestError("text_pair must be a string, beside a text prompt.", "text_pair")
        if has_ids:
            ids = as_sequence(parts["prompt_token_ids"])
            return ids[:kept] if kept else ids, ()
        first, most = parts["prompt"], kept or _COUNTED_CONTEXTS * self._context
        if not (first or second):
            raise empty_prompt()
        tokenizer = need_tokenizer(self._tokenizer, "prompt")
        if self._spec.lower_case:
            first, second = first.lower(), second and second.lower()
        if second is None:
            return tokenizer.encode_within(first, most, add_special_tokens, "prompt"), ()
        return tokenizer.encode_pair(first, second, most, "prompt")

    def _check_dimensions(self, asked: int | None) -> None:
        sizes, width = self._spec.dimensions, self._spec.width
        if asked is None or asked in sizes or (asked == width and not sizes):
            return
        allowed = f"from 1 to {width}" if isinstance(sizes, range) else f"one of {list(sizes)}"
        if not sizes:
            allowed = f"{width}, because this model was not trained to be cut (matryoshka)"
        raise RequestError(f"dimensions must be {allowed}; got {asked}.", "dimensions")
