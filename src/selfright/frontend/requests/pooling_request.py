"""Requests for an embedding, a class or a score: how they are checked, and their one output."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from selfright.frontend.requests.late_chunking import (
    LateChunking,
    find_chunks,
    not_for_late_chunking,
)
from selfright.frontend.requests.pooling_inputs import (
    InputEncoder,
    Purpose,
    Tokens,
    purpose_of,
    tells_roles_apart,
)
from selfright.frontend.requests.prompts import (
    as_sequence,
    checked_tokens,
    empty_prompt,
    need_tokenizer,
    prompt_parts,
    salt_digest,
)
from selfright.frontend.requests.request import Choice, Request
from selfright.frontend.requests.token_labels import TokenPlaces, find_places
from selfright.inputs import PromptType
from selfright.outputs import PoolingOutput, PoolingRequestOutput
from selfright.pooling_params import PoolingParams
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError, RequestError, RequestFailedError, SelfrightError
from selfright.protocol.messages import Pooled, Pooling, Ready, SequenceSpec, Update
from selfright.sampling_params import SamplingParams
from selfright.system.log import get_logger
from selfright.text.tokenization.files import has_token_types
from selfright.text.tokenization.tokenizer import Tokenizer

logger = get_logger(__name__)

# A text is counted up to this many contexts, to say how long it is. Past that it is not read.
_COUNTED_CONTEXTS = 8


@dataclass(slots=True, eq=False, kw_only=True, repr=False)
class PoolingRequest(Request):
    pooling: Pooling
    late_chunking: LateChunking | None = None
    places: TokenPlaces | None = None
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
        chunking = self.late_chunking
        return PoolingRequestOutput(
            self.request_id,
            PoolingOutput(chunking.vectors(data) if chunking else data),
            self.prompt_token_ids,
            self._cached_tokens or 0,
            late_chunking=chunking.metadata if chunking else None,
            offsets=self.places.offsets if self.places else None,
            entities=self.places.entities(data) if self.places else None,
        )


class CheckedPooling(NamedTuple):
    """Parameters that any number of prompts may share, with no further check."""

    params: PoolingParams


class PoolingPreparer:
    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        from selfright.models.pooling.spec import pooling_spec

        spec = pooling_spec(Path(config.model), ready.model_config, config, ready.encoder)
        assert spec is not None, "the worker has pooling tasks"
        self.defaults: dict[str, Any] = {}
        self.probe = PoolingParams()  # the least that can be asked
        self.spec = spec
        self.default_task = config.pooling_task or spec.tasks[0]
        if self.default_task not in spec.tasks:
            raise ConfigError(
                f"--pooler-config asks for the task {self.default_task}, but this model's are "
                f"{' and '.join(spec.tasks)}."
            )
        self.encoder = None
        if tokenizer is not None:
            self.encoder = InputEncoder(spec.inputs, tokenizer, config.raw_chat_text)
        self._has_types = has_token_types(Path(config.tokenizer or config.model))
        self._lengths = dict(spec.inputs.lengths)
        if config.max_model_len:
            self._lengths.pop(None, None)
        for key in spec.ignored_keys:
            logger.warning(
                "%r in config_sentence_transformers.json is unknown, and has no effect.", key
            )
        self._tokenizer = tokenizer
        self._context = ready.settled.max_model_len
        self._vocab_size = ready.vocab_size

    def check(self, params: object, output_kind: object = None) -> CheckedPooling:
        if isinstance(params, CheckedPooling):
            return params
        tasks = " and ".join(self.spec.tasks)
        if isinstance(params, SamplingParams):
            raise RequestError(f"This model cannot generate text. Its tasks are {tasks}.", "model")
        if not isinstance(params, PoolingParams):
            raise RequestError(f"Expected PoolingParams; got {reprlib.repr(params)}.")
        params = params.clone()
        if params.late_chunking_params:
            params.task = params.task or "token_embed"
            if params.task != "token_embed":
                raise not_for_late_chunking(f"the task {params.task}: it needs token_embed")
            if params.truncate_prompt_tokens is not None:
                raise not_for_late_chunking("truncate_prompt_tokens")
        if params.task not in (None, *self.spec.tasks):
            raise RequestError(
                f"Unsupported task: {params.task!r}. This model's tasks are {tasks}.", "task"
            )
        self._check_dimensions(params.dimensions)
        purpose_of(self.spec.inputs, params.prompt_name, params.input_type)
        if (params.truncate_prompt_tokens or 0) > self._context:
            raise RequestError(
                f"truncate_prompt_tokens must be at most the context of {self._context} tokens, "
                f"or -1 for that; got {params.truncate_prompt_tokens}.",
                "truncate_prompt_tokens",
            )
        return CheckedPooling(params)

    def ahead(self, prompts: Sequence[Any], params: object) -> Iterable[Any]:
        """The same prompts, of which a long list is tokenized on several threads."""
        if self.encoder is None or len(prompts) < 2:
            return prompts
        try:
            purpose = self._purpose(self.check(params).params, None)
        except RequestError:  # it is raised again for each prompt
            return prompts
        return self.encoder.ahead(prompts, purpose)

    def prepare(
        self, prompt: PromptType, checked: CheckedPooling, add_special_tokens: bool, **common: Any
    ) -> PoolingRequest:
        """Beside the usual keys, a prompt may have `scored_as`, its role in a search, and
        `rendered`, which says that it already holds the model's prompt and template.
        """
        params = checked.params
        given: Any = dict(prompt) if isinstance(prompt, Mapping) else prompt
        own = {}
        if isinstance(given, dict):
            own = {key: given.pop(key, None) for key in ("scored_as", "rendered")}
        parts, task = prompt_parts(given, "text_pair"), params.task or self.default_task
        purpose = self._purpose(params, own.get("scored_as"))
        limit = min(
            self._lengths.get(purpose.role, self._lengths.get(None, self._context)), self._context
        )
        kept = limit if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if parts.get("prompt_token_ids") is not None:
            tokens = self._given_ids(parts, params, purpose, kept)
        else:
            most = kept or _COUNTED_CONTEXTS * limit
            tokens = self._encoded(
                parts,
                None if own.get("rendered") else purpose,
                most,
                add_special_tokens,
                params.truncation_side,
            )
        if (length := len(tokens.ids)) > limit:
            counted = length != _COUNTED_CONTEXTS * limit
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the input has "
                f"{'' if counted else 'at least '}{length}. Shorten it, "
                "or set truncate_prompt_tokens to -1 to have it cut.",
                "prompt",
                "context_length_exceeded",
            )
        ids = checked_tokens(tokens.ids, self._vocab_size)
        chunking = None
        if asked := params.late_chunking_params:
            if (
                parts.get("prompt_token_ids") is not None
                or parts.get("text_pair")
                or own.get("rendered")
            ):
                raise not_for_late_chunking("token ids, pairs or messages: it needs a text")
            tokenizer = need_tokenizer(self._tokenizer, "late_chunking_params")
            chunks = find_chunks(tokenizer, purpose.prompt, parts["prompt"], ids, asked.chunk_size)
            given_ending = params.use_activation
            chunking = LateChunking(
                chunks, self.spec.use_ending if given_ending is None else given_ending
            )
        places = None
        is_text = parts.get("prompt_token_ids") is None and parts.get("text_pair") is None
        if task == "token_classify" and is_text and not own.get("rendered"):
            tokenizer = need_tokenizer(self._tokenizer, "prompt")
            places = find_places(tokenizer, parts["prompt"], ids, self.spec.labels)
        whole = params.dimensions == self.spec.width and not self.spec.dimensions
        skips = not self.spec.pools_prompt and not task.startswith("token_")
        pooling = Pooling(
            task=task,
            dimensions=None if whole else params.dimensions,
            activation=False if chunking else params.use_activation,
            token_types=tuple(tokens.types) if self._has_types and any(tokens.types) else None,
            start=min(tokens.prompt_length, length - 1) if skips else 0,
            stop=next((n for n in range(length, 0, -1) if ids[n - 1] != self.spec.padding), 1),
        )
        return PoolingRequest(
            prompt_token_ids=ids,
            params=params,
            pooling=pooling,
            late_chunking=chunking,
            places=places,
            cache_salt=salt_digest(parts.get("cache_salt")),
            choices=[Choice(0)],
            **common,
        )

    def encode(self, text: str, add_special_tokens: bool, truncate: int | None) -> list[int]:
        most = self._context if truncate == -1 else truncate or _COUNTED_CONTEXTS * self._context
        return self._encoded({"prompt": text}, None, most, add_special_tokens).ids

    def _purpose(self, params: PoolingParams, scored_as: str | None) -> Purpose:
        inputs, input_type = self.spec.inputs, params.input_type
        if input_type is None and scored_as and tells_roles_apart(inputs):
            input_type = scored_as
        return purpose_of(inputs, params.prompt_name, input_type)

    def _given_ids(
        self, parts: Mapping[str, Any], params: PoolingParams, purpose: Purpose, kept: int | None
    ) -> Tokens:
        if parts.get("text_pair") is not None:
            raise _bad_pair()
        if purpose.prompt and (params.prompt_name or params.input_type):
            param = "prompt_name" if params.prompt_name else "input_type"
            raise RequestError(f"{param} needs text: token ids are pooled as they are.", param)
        ids = as_sequence(parts["prompt_token_ids"])
        return Tokens(
            list(ids[-kept:] if kept and params.truncation_side == "left" else ids[:kept]), []
        )

    def _encoded(
        self,
        parts: Mapping[str, Any],
        purpose: Purpose | None,
        most: int,
        add_special_tokens: bool,
        side: str | None = None,
    ) -> Tokens:
        """With no purpose, the text is taken as it is."""
        first, second = parts["prompt"], parts.get("text_pair")
        if not isinstance(second, str | None):
            raise _bad_pair()
        if not (first or second):
            raise empty_prompt()
        tokenizer = need_tokenizer(self._tokenizer, "prompt")
        if purpose is None or self.encoder is None:
            return Tokens(
                tokenizer.encode_within(first, most, add_special_tokens, "prompt", side), []
            )
        texts = [first] if second is None else [first, second]
        return self.encoder.encode(texts, purpose, most, add_special_tokens, side)

    def _check_dimensions(self, asked: int | None) -> None:
        sizes, width = self.spec.dimensions, self.spec.width
        if asked is None or asked in sizes or (asked == width and not sizes):
            return
        allowed = f"from 1 to {width}" if isinstance(sizes, range) else f"one of {list(sizes)}"
        if not sizes:
            allowed = f"{width}, because this model was not trained to be cut (matryoshka)"
        raise RequestError(f"dimensions must be {allowed}; got {asked}.", "dimensions")


def _bad_pair() -> RequestError:
    return RequestError("text_pair must be a string, beside a text prompt.", "text_pair")
