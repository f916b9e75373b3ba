"""How to generate: vLLM's names, meanings and defaults.

Whatever can be checked without a model is checked when an object is made, and raises a
RequestError that names the field and its limit.
"""

from __future__ import annotations

import enum
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from selfright.errors import RequestError

_INT64 = 2**63
_GREEDY_BELOW = 1e-5
# Logits are float32: scaling them by more than this, either way, could overflow.
_MAX_SCALE = 1e6
_MAX_BIAS = 100.0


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
        kinds = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs takes exactly one of {', '.join(kinds)}; "
                f"got {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        if self.choice is not None:
            self.choice = _items("structured_outputs.choice", self.choice, "strings")
            if not self.choice or not all(isinstance(text, str) for text in self.choice):
                raise _invalid("structured_outputs.choice", "one or more strings", self.choice)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise _invalid(f"structured_outputs.{name}", "a string", getattr(self, name))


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
    truncate_prompt_tokens: int | None = None  # keeps the last k; -1 keeps what fits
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
                raise _invalid(name, f"between 0 and {limit} (--max-logprobs)", count)

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_lengths()
        self._check_stops()
        self._check_constraints()
        _check_switches(self)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _invalid("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_distribution(self) -> None:
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number(
            "repetition_penalty", self.repetition_penalty, 0, _MAX_SCALE, above=True
        )
        self.repetition_penalty = max(self.repetition_penalty, 1 / _MAX_SCALE)
        self.temperature = _number("temperature", self.temperature, 0, _MAX_SCALE)
        if self.temperature < _GREEDY_BELOW:
            self.temperature = 0.0
        self.top_p = _number("top_p", self.top_p, 0, 1, above=True)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.top_k = _integer("top_k", self.top_k, -1)
        if not 0 < self.top_k < 2**31:  # past any vocabulary, it filters nothing
            self.top_k = 0
        if self.seed is not None:
            seed = _integer("seed", self.seed, -_INT64, _INT64 - 1)
            self.seed = None if seed == -1 else seed

    def _check_lengths(self) -> None:
        self.n = _integer("n", self.n, 1)
        if self.max_tokens is not None:
            self.max_tokens = _integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0, _INT64 - 1)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _invalid("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(self, name)
            if isinstance(count, bool):
                setattr(self, name, int(count))
            elif count is not None:
                setattr(self, name, _integer(name, count, -1))
        if self.truncate_prompt_tokens is not None:
            kept = _integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
            if kept == 0:
                raise _invalid("truncate_prompt_tokens", "at least 1, or -1 for what fits", kept)
            self.truncate_prompt_tokens = kept

    def _check_stops(self) -> None:
        self.stop = _texts("stop", self.stop)
        if self.stop and not self.detokenize:
            raise RequestError(
                "stop strings need detokenize=True; without it, use stop_token_ids.", "stop"
            )
        self.stop_token_ids = _ids("stop_token_ids", self.stop_token_ids)

    def _check_constraints(self) -> None:
        self.bad_words = _texts("bad_words", self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise _invalid("allowed_token_ids", "one or more token ids", [])
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise _invalid(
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
        self.beam_width = _integer("beam_width", self.beam_width, 1)
        self.max_tokens = _integer("max_tokens", self.max_tokens, 1)
        self.temperature = _number("temperature", self.temperature, 0, _MAX_SCALE)
        self.length_penalty = _number("length_penalty", self.length_penalty, -32, 32)
        _check_switches(self)


def check_token_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{name} holds the token id {_shown(token)}, but this model's ids run "
                f"from 0 to {vocab_size - 1}.",
                name,
            )


def _shown(value: object) -> str:
    # repr() itself fails on integers of thousands of digits.
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    return reprlib.repr(value)


def _invalid(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {expected}; got {_shown(value)}.", name)


def _number(name: str, value: Any, low: float, high: float, above: bool = False) -> float:
    if type(value) is float or (isinstance(value, Real) and not isinstance(value, bool)):
        number: Any = value
        if low <= number <= high and not (above and number == low):
            return float(number)
    bounds = f"above {low} and at most {high:.0f}" if above else f"between {low} and {high:.0f}"
    raise _invalid(name, f"a number {bounds}", value)


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    whole = _is_integer(value) or (isinstance(value, float) and value.is_integer())
    if whole and low <= value and (high is None or value <= high):
        return int(value)
    bounds = f"of at least {low}" if high is None else f"between {low} and {high}"
    raise _invalid(name, f"an integer {bounds}", value)


def _items(name: str, value: Any, kind: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _invalid(name, f"a list of {kind}", value)
    return list(value)


def _texts(name: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else _items(name, value, "strings")
    for text in texts:
        if not isinstance(text, str) or not text:
            raise _invalid(name, "a list of strings, none of them empty", text)
    return texts


def _ids(name: str, value: Any) -> list[int]:
    ids = _items(name, value, "token ids")
    for token in ids:
        if not _is_integer(token):
            raise _invalid(name, "a list of integer token ids", token)
    return [int(token) for token in ids]


def _biases(biases: Any) -> dict[int, float]:
    """Keys may be strings, as JSON makes them. Values are clamped, as vLLM clamps them."""
    if not isinstance(biases, Mapping):
        raise _invalid("logit_bias", "a mapping from token ids to numbers", biases)
    checked = {}
    for token, bias in biases.items():
        is_id = _is_integer(token) or (
            isinstance(token, str) and len(token) < 32 and token.removeprefix("-").isdecimal()
        )
        if not is_id or not isinstance(bias, Real) or bias != bias:
            raise _invalid("logit_bias", "a mapping from token ids to numbers", {token: bias})
        number: Any = bias
        checked[int(token)] = float(min(max(number, -_MAX_BIAS), _MAX_BIAS))
    return checked


def _check_switches(params: SamplingParams | BeamSearchParams) -> None:
    for field in fields(params):
        if field.type == "bool":
            value = getattr(params, field.name)
            if value not in (True, False):
                raise _invalid(field.name, "true or false", value)
            setattr(params, field.name, bool(value))
