"""How to generate: vLLM's names, meanings and defaults.

Whatever can be checked without a model is checked when an object is made, and raises a
RequestError that names the field and its limit.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from selfright.protocol import checks
from selfright.protocol.errors import RequestError

CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_INT64 = 2**63
_GREEDY_BELOW = 1e-5
# Logits are float32: scaling them by more than this, either way, could overflow.
_MAX_SCALE = 1e6
_MAX_BIAS = 100.0

_MOST_IDS = 300_000  # more than the largest vocabulary has
MOST_ENTRIES = {
    "stop_token_ids": _MOST_IDS,
    "allowed_token_ids": _MOST_IDS,
    "logit_bias": _MOST_IDS,
    "bad_words": 16_384,
}
# Each bad word is tokenized, and each of their lengths costs a look-up at every step.
_MOST_BAD_CHARACTERS = 2**18
_LONGEST_BAD_WORD = 1024


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds only what is new
    FINAL_ONLY = 2  # one output, at the end


@dataclass
class StructuredOutputsParams:
    """One constraint on the output."""

    json: str | dict[str, Any] | bool | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.json_object = self.json_object or None
        given = [kind for kind in CONSTRAINTS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs takes exactly one of {', '.join(CONSTRAINTS)}; "
                f"got {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        if self.choice is not None:
            self.choice = checks.items("structured_outputs.choice", self.choice, "strings")
            if not self.choice or not all(isinstance(text, str) for text in self.choice):
                raise checks.invalid(
                    "structured_outputs.choice", "one or more strings", self.choice
                )
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise checks.invalid(f"structured_outputs.{name}", "a string", getattr(self, name))


@dataclass
class SamplingParams:
    """Once made, `stop`, `stop_token_ids` and `bad_words` are always lists."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: no filter
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # a ceiling; None runs to the end of the context
    min_tokens: int = 0
    logprobs: int | None = None  # -1: the whole vocabulary, if max_logprobs allows it
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    keep_special_tokens: tuple[str, ...] = ()  # stay in the text all the same: parsers need them
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # keeps the last k; -1 leaves room for max_tokens
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    @classmethod
    def from_optional(cls, **options: Any) -> SamplingParams:
        """As the constructor, but None means the default (for max_tokens, no ceiling)."""
        return cls(**{k: v for k, v in options.items() if v is not None or k == "max_tokens"})

    def clone(self) -> SamplingParams:
        """An independent copy, checked afresh: fields may have been assigned since it was made."""
        return replace(self)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def check_for_model(self, vocab_size: int, max_logprobs: int) -> None:
        """The checks that need a model. A `max_logprobs` of -1 means no limit."""
        check_token_ids("stop_token_ids", self.stop_token_ids or (), vocab_size)
        check_token_ids("allowed_token_ids", self.allowed_token_ids or (), vocab_size)
        check_token_ids("logit_bias", self.logit_bias or (), vocab_size)
        limit = vocab_size if max_logprobs == -1 else min(max_logprobs, vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(self, name)
            if count is not None and (vocab_size if count == -1 else count) > limit:
                raise checks.invalid(name, f"between 0 and {limit} (--max-logprobs)", count)

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_lengths()
        self._check_stops()
        self._check_constraints()
        _check_switches(self)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.invalid("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_distribution(self) -> None:
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 0, _MAX_SCALE, above=True
        )
        self.repetition_penalty = max(self.repetition_penalty, 1 / _MAX_SCALE)
        self.temperature = checks.number("temperature", self.temperature, 0, _MAX_SCALE)
        if self.temperature < _GREEDY_BELOW:
            self.temperature = 0.0
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above=True)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        if not 0 < self.top_k < 2**31:  # past any vocabulary, it filters nothing
            self.top_k = 0
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -_INT64, _INT64 - 1)
            self.seed = None if seed == -1 else seed

    def _check_lengths(self) -> None:
        self.n = checks.integer("n", self.n, 1)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, _INT64 - 1)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.invalid(
                "min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens
            )
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(self, name)
            if isinstance(count, bool):
                setattr(self, name, int(count))
            elif count is not None:
                setattr(self, name, checks.integer(name, count, -1))
        self.truncate_prompt_tokens = checks.truncation(self.truncate_prompt_tokens)

    def _check_stops(self) -> None:
        self.stop = checks.texts("stop", self.stop)
        if self.stop and not self.detokenize:
            raise RequestError(
                "stop strings need detokenize=True; without it, use stop_token_ids.", "stop"
            )
        self.stop_token_ids = _ids("stop_token_ids", self.stop_token_ids)

    def _check_constraints(self) -> None:
        self.bad_words = _bad_words(self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.invalid("allowed_token_ids", "one or more token ids", [])
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise checks.invalid(
                "structured_outputs", "a StructuredOutputsParams", self.structured_outputs
            )


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # accepted as in vLLM: beams are ranked by the raw logprobs
    length_penalty: float = 1.0  # a beam's score is its logprob / length ** length_penalty
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        self.beam_width = checks.integer("beam_width", self.beam_width, 1)
        self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.temperature = checks.number("temperature", self.temperature, 0, _MAX_SCALE)
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -32, 32)
        _check_switches(self)


def check_token_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{name} holds the token id {checks.shown(token)}, but this model's ids run "
                f"from 0 to {vocab_size - 1}.",
                name,
            )


def _ids(name: str, ids: Any) -> list[int]:
    return checks.ids(name, ids, MOST_ENTRIES[name])


def _bad_words(given: Any) -> list[str]:
    words = checks.texts("bad_words", given, MOST_ENTRIES["bad_words"])
    lengths = list(map(len, words))
    checks.at_most("bad_words", sum(lengths), _MOST_BAD_CHARACTERS, "characters in all")
    checks.at_most("bad_words", max(lengths, default=0), _LONGEST_BAD_WORD, "characters in a word")
    return words


def _biases(biases: Any) -> dict[int, float]:
    """Keys may be strings, as JSON makes them. Values are clamped, as vLLM clamps them."""
    if not isinstance(biases, Mapping):
        raise checks.invalid("logit_bias", "a mapping from token ids to numbers", biases)
    checks.at_most("logit_bias", len(biases), MOST_ENTRIES["logit_bias"], "entries")
    checked = {}
    for token, bias in biases.items():
        is_id = checks.is_integer(token) or (
            isinstance(token, str) and len(token) < 32 and token.removeprefix("-").isdecimal()
        )
        if not is_id or not isinstance(bias, float | Real) or bias != bias:
            raise checks.invalid("logit_bias", "a mapping from token ids to numbers", {token: bias})
        number: Any = bias
        checked[int(token)] = float(min(max(number, -_MAX_BIAS), _MAX_BIAS))
    return checked


def _check_switches(params: SamplingParams | BeamSearchParams) -> None:
    for field in fields(params):
        if field.type == "bool":
            setattr(params, field.name, checks.switch(field.name, getattr(params, field.name)))
