"""Turns a prompt and its SamplingParams into a Request that no worker will refuse."""

from __future__ import annotations

import hashlib
import operator
import random
import reprlib
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from selfright.config import EngineConfig
from selfright.errors import RequestError
from selfright.frontend.generation_config import GenerationConfig
from selfright.frontend.request import Request
from selfright.inputs import PromptType
from selfright.log import get_logger
from selfright.messages import Image, Ready, Sampling
from selfright.sampling_params import (
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    check_token_ids,
)
from selfright.text.stop_strings import StopStrings
from selfright.text.tokenizer import Tokenizer

logger = get_logger(__name__)

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "cache_salt")
_INT64 = 2**63


@dataclass(frozen=True)
class CheckedParams:
    """The work that does not depend on the prompt, done once for any number of them."""

    params: SamplingParams  # a private copy
    sampling: Sampling  # but for the seed and the lengths
    stops: StopStrings


class Preparer:
    """Safe to share between threads. Grammars, images and long texts make it block."""

    def __init__(self, config: EngineConfig, ready: Ready, tokenizer: Tokenizer | None) -> None:
        eos = tokenizer.eos_token_id if tokenizer is not None else None
        self.generation = GenerationConfig.settle(config, ready, eos)
        self._config = config
        self._model_config = ready.model_config
        self._tokenizer = tokenizer
        self._context = ready.settled.max_model_len
        self._vocab_size = ready.vocab_size
        self._seeds = random.Random(config.seed)
        self._priority_noted = False

    def check(
        self, params: SamplingParams, output_kind: RequestOutputKind | None = None
    ) -> CheckedParams:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Expected SamplingParams; got {reprlib.repr(params)}.")
        params = params.clone()
        params.output_kind = output_kind or params.output_kind
        params.check_for_model(self._vocab_size, self._config.max_logprobs)
        if params.stop:
            self._tokenizer_for("stop")
        decodable = self._vocab_size if self._tokenizer is None else self._tokenizer.vocab_limit
        end_tokens = () if params.ignore_eos else self.generation.end_tokens
        allowed = params.allowed_token_ids
        if allowed and min(allowed) >= decodable:
            raise RequestError(
                "allowed_token_ids holds only padding ids, which are never sampled: the "
                f"tokenizer's ids run from 0 to {decodable - 1}.",
                "allowed_token_ids",
            )
        sampling = Sampling(
            seed=0,
            max_tokens=1,
            vocab_limit=min(decodable, self._vocab_size),
            temperature=params.temperature,
            top_k=params.top_k if params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            stop_token_ids=tuple(sorted({*end_tokens, *(params.stop_token_ids or ())})),
            logprobs=self._listed(params.logprobs),
            prompt_logprobs=self._listed(params.prompt_logprobs),
            logit_bias=params.logit_bias or {},
            allowed_token_ids=tuple(sorted(set(allowed))) if allowed else None,
            bad_words=self._bad_words(params.bad_words or []),
        )
        if params.structured_outputs is not None:
            sampling = self._with_grammar(sampling, params.structured_outputs)
        return CheckedParams(params, sampling, StopStrings(params.stop_strings))

    def prepare(
        self,
        prompt: PromptType,
        params: SamplingParams | CheckedParams,
        request_id: str,
        priority: int,
        add_special_tokens: bool,
        output_kind: RequestOutputKind | None,
    ) -> Request:
        arrived_at = time.monotonic()
        checked = params if isinstance(params, CheckedParams) else self.check(params, output_kind)
        params = checked.params
        parts = _prompt_parts(prompt)
        if parts.get("prompt_token_ids") is None:
            tokens = self.encode(parts["prompt"], add_special_tokens, params.truncate_prompt_tokens)
        else:
            tokens = self._given_tokens(parts["prompt_token_ids"], params.truncate_prompt_tokens)
        if not tokens:
            raise _empty_prompt()
        if not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            check_token_ids("prompt", tokens, self._vocab_size)
        tokens, images = self._attach_images(tokens, parts.get("multi_modal_data"))
        self._check_length(len(tokens))

        ceilings = (params.max_tokens, self.generation.max_tokens, self._context - len(tokens))
        max_tokens = min(ceiling for ceiling in ceilings if ceiling is not None)
        sampling = replace(
            checked.sampling,
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed % 2**64,
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
        )
        return Request(
            request_id=request_id,
            prompt=parts.get("prompt"),
            prompt_token_ids=tokens,
            params=params,
            sampling=sampling,
            tokenizer=self._tokenizer if params.detokenize else None,
            stops=checked.stops,
            end_tokens=frozenset() if params.ignore_eos else self.generation.end_tokens,
            images=images,
            cache_salt=_salt(parts.get("cache_salt")),
            priority=self._priority(priority),
            arrived_at=arrived_at,
        )

    def encode(self, text: str, add_special_tokens: bool, truncate: int | None) -> list[int]:
        if not text:  # checked here, because a start token would hide it
            raise _empty_prompt()
        tokenizer = self._tokenizer_for("prompt")
        return tokenizer.encode_prompt(
            text, self._context, add_special_tokens, self._kept(truncate)
        )

    def _kept(self, truncate: int | None) -> int | None:
        """Truncating to the whole context still leaves room for one token of output."""
        return self._context - 1 if truncate in (-1, self._context) else truncate

    def _given_tokens(self, given: Any, truncate: int | None) -> list[int]:
        tokens = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(tokens, list | tuple):
            raise _not_tokens(given)
        if kept := self._kept(truncate):
            tokens = tokens[-kept:]
        self._check_length(len(tokens))
        kinds = set(map(type, tokens))
        if bool in kinds:
            raise _not_tokens(given)
        try:
            return list(tokens if kinds == {int} else map(operator.index, tokens))
        except TypeError:
            raise _not_tokens(given) from None

    def _check_length(self, length: int) -> None:
        if length >= self._context:
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, but the prompt "
                f"has {length} tokens, and the output needs at least one more. Shorten the "
                "prompt, or raise --max-model-len.",
                "prompt",
                "context_length_exceeded",
            )

    def _attach_images(self, tokens: list[int], data: Any) -> tuple[list[int], list[Image]]:
        if data is not None and (not isinstance(data, Mapping) or data.keys() - {"image"}):
            raise RequestError(
                'multi_modal_data must be {"image": an image, or a list of images}; '
                f"got {reprlib.repr(data)}.",
                "multi_modal_data",
            )
        given = data.get("image") if data else None
        sources = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
        if not sources:
            return tokens, []
        from selfright.text.images import ImageInputs

        return ImageInputs(self._config, self._model_config).attach(tokens, sources, self._context)

    def _listed(self, count: int | None) -> int | None:
        return self._vocab_size if count == -1 else count

    def _bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """Each word is banned as it would begin a text, and as it would follow a space."""
        banned: dict[tuple[int, ...], None] = {}
        for word in dict.fromkeys(word.lstrip() or word for word in words):
            for spelling in (word, f" {word}"):
                tokens = self._tokenizer_for("bad_words").encode_prompt(
                    spelling, self._context, add_special_tokens=False, param="bad_words"
                )
                if tokens and max(tokens) < self._vocab_size:
                    banned[tuple(tokens)] = None
        return tuple(banned)

    def _with_grammar(self, sampling: Sampling, constraint: StructuredOutputsParams) -> Sampling:
        self._tokenizer_for("structured_outputs")
        from selfright.text.grammar import compile_grammar
        from selfright.text.grammar.limits import SCHEMA_LIMITS

        grammar = compile_grammar(constraint)
        return replace(sampling, grammar=grammar, grammar_seconds=SCHEMA_LIMITS.seconds)

    def _priority(self, priority: Any) -> int:
        if not hasattr(priority, "__index__") or not -_INT64 <= priority < _INT64:
            raise RequestError(
                f"priority must be an integer between {-_INT64} and {_INT64 - 1}.", "priority"
            )
        if priority and self._config.scheduling_policy != "priority" and not self._priority_noted:
            self._priority_noted = True
            logger.info("A request's priority has no effect without --scheduling-policy priority.")
        return operator.index(priority)

    def _tokenizer_for(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"{field} needs a tokenizer, but --skip-tokenizer-init is set. Use token ids.",
                field,
            )
        return self._tokenizer


def _prompt_parts(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": () if prompt is None else prompt}
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None:
            raise RequestError(
                f"A prompt cannot take {reprlib.repr(key)}. It takes {', '.join(_PROMPT_KEYS)}.",
                "prompt",
            )
    text = prompt.get("prompt")
    if not isinstance(text, str) and (text is not None or prompt.get("prompt_token_ids") is None):
        raise RequestError(
            "A prompt needs a string as `prompt`, or token ids as `prompt_token_ids`.", "prompt"
        )
    return prompt


def _salt(salt: Any) -> str | None:
    """A digest, so that a salt of any length or spelling can cross to the worker."""
    if salt is None:
        return None
    if not isinstance(salt, str) or not salt:
        raise RequestError("cache_salt must be a string that is not empty.", "cache_salt")
    return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


def _empty_prompt() -> RequestError:
    return RequestError("The prompt is empty: it needs at least one token.", "prompt")


def _not_tokens(given: Any) -> RequestError:
    return RequestError(
        f"prompt must be text or a list of integer token ids; got {reprlib.repr(given)}.", "prompt"
    )
