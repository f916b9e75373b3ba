"""Rotary frequencies, and the ways in which checkpoints stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from selfright.models.settings import Settings
from selfright.ops import Rope
from selfright.system.log import get_logger

_Doubles = NDArray[np.float64]
_ORIGINAL = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_ANY_KIND_KEYS = frozenset(
    {
        *("rope_type", "type", "rope_theta", _PARTIAL, "factor", _ORIGINAL),
        *("mrope_section", "mrope_interleaved", "finetuned"),
    }
)
# Some models' own code reads these, so a checkpoint that sets one would not run as it was trained.
_READ_BY_OTHER_MODELS = ("llama_4_scaling_beta", "short_mscale", "long_mscale", "alpha")

logger = get_logger(__name__)


def plain_frequencies(theta: float, width: int) -> _Doubles:
    return np.power(theta, -np.arange(0, width, 2, dtype=np.float64) / width)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """How much YaRN amplifies a query or a key, to keep attention as sharp as it was."""
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


class RopeSettings:
    """A model's rope, in either spelling: `rope_parameters`, or `rope_theta` and `rope_scaling`."""

    def __init__(self, model: Settings, parameters: Settings | None = None) -> None:
        self._model = model
        self._newer = model.section("rope_parameters")
        if self._newer.has("full_attention"):  # one rope for each kind of layer
            self._newer = self._newer.section("full_attention")
        if parameters is None:
            older = model.section("rope_scaling")
            parameters = older if older.values else self._newer
        self.parameters = parameters
        key = "rope_type" if parameters.has("rope_type") else "type"
        if parameters.has("long_factor") and parameters.values.get(key) in ("su", "yarn"):
            self.kind = "longrope"  # under the names that Phi-3's first releases gave it
        else:
            self.kind = parameters.choice(key, _KINDS, "default")

    @classmethod
    def of_windows(cls, model: Settings, theta: float) -> RopeSettings:
        """The rope of the sliding layers, where they have their own. It is not stretched."""
        usual = {"rope_theta": theta, _PARTIAL: model.number(_PARTIAL, 1.0)}
        stated = model.section("rope_parameters").section("sliding_attention")
        return cls(model, stated.with_defaults(usual))

    @property
    def theta(self) -> float:
        return self._shared("rope_theta", 10000.0)

    @property
    def turned_share(self) -> float:
        return self._shared(_PARTIAL, 1.0)

    @property
    def original_length(self) -> int:
        """The context that the model had before it was stretched."""
        for settings in (self._model, self.parameters):
            if settings.has(_ORIGINAL):
                return settings.size(_ORIGINAL)
        return self._model.size("max_position_embeddings")

    @property
    def factor(self) -> float:
        if self.kind in ("yarn", "longrope") and not self.parameters.has("factor"):
            return self._model.size("max_position_embeddings") / self.original_length
        return self.parameters.number("factor")

    def build(self, head_dim: int, max_model_len: int, also_read: Iterable[str] = ()) -> Rope:
        """`also_read` has the keys among the parameters that the family itself honours."""
        kind = _KINDS[self.kind]
        for key in sorted(
            self.parameters.values.keys() - _ANY_KIND_KEYS - {*kind.keys, *also_read}
        ):
            if key in _READ_BY_OTHER_MODELS:
                self.parameters.only(key)
            elif self.parameters.has(key):
                _note_unread(key, self.kind)
        width = head_dim if self.kind == "proportional" else int(head_dim * self.turned_share)
        if width % 2 or not 0 < width <= head_dim:
            key = _PARTIAL if width != head_dim else "head_dim"
            raise self._model.error(key, f"rope cannot turn {width} of a head's {head_dim} columns")
        frequencies, scale = kind.stretch(self, plain_frequencies(self.theta, width), max_model_len)
        return Rope(frequencies.astype(np.float32), scale)

    def _shared(self, key: str, default: float) -> float:
        # A rope_scaling given as an override must not hide the base in rope_parameters.
        for settings in (self.parameters, self._newer, self._model):
            if settings.has(key):
                return settings.number(key)
        return default


@cache
def _note_unread(key: str, kind: str) -> None:
    logger.warning("%r has no effect on a rope of type %s, here as in transformers.", key, kind)


def _default(rope: RopeSettings, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    return plain, 1.0


def _linear(rope: RopeSettings, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    return plain / rope.factor, 1.0


def _proportional(rope: RopeSettings, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    """The frequencies of a whole head, of which the slower ones stand still."""
    turns = np.arange(len(plain)) < int(len(plain) * rope.turned_share)
    return plain * turns / rope.parameters.number("factor", 1.0), 1.0


def _slow_down(plain: _Doubles, factor: float, share: _Doubles) -> _Doubles:
    """Each frequency as it is where its share is 0 or less, and `factor` times slower from 1."""
    share = np.clip(share, 0, 1)
    return plain * (1 - share) + plain / factor * share


def _llama3(rope: RopeSettings, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    low = rope.parameters.number("low_freq_factor")
    high = rope.parameters.number("high_freq_factor")
    turns = rope.original_length * plain / (2 * math.pi)
    return _slow_down(plain, rope.factor, (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(rope: RopeSettings, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    parameters = rope.parameters

    def index_that_turns(times: float) -> float:
        """Which frequency makes this many turns over the original context."""
        period = rope.original_length / times
        return len(plain) * math.log(period / (2 * math.pi)) / max(math.log(rope.theta), 1e-9)

    first = index_that_turns(parameters.number("beta_fast", 32))
    last = index_that_turns(parameters.number("beta_slow", 1))
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    share = (np.arange(len(plain), dtype=np.float64) - first) / (last - first or 0.001)

    scale = yarn_gain(rope.factor)
    if parameters.values.get("mscale") and parameters.values.get("mscale_all_dim"):
        scale = yarn_gain(rope.factor, parameters.number("mscale"))
        scale /= yarn_gain(rope.factor, parameters.number("mscale_all_dim"))
    return _slow_down(plain, rope.factor, share), parameters.number("attention_factor", scale)


def _longrope(rope: RopeSettings, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    # Chosen by the context limit, not a sequence's length: cached keys never go out of date.
    key = "long_factor" if context > rope.original_length else "short_factor"
    divisors = np.array(rope.parameters.items(key, float))
    if divisors.shape != plain.shape or not (divisors > 0).all():
        raise rope.parameters.error(key, f"it must hold {len(plain)} positive numbers")
    growth = math.log(max(rope.factor, 1.0)) / math.log(max(rope.original_length, 2))
    return plain / divisors, rope.parameters.number("attention_factor", math.sqrt(1 + growth))


class _Kind(NamedTuple):
    stretch: Callable[[RopeSettings, _Doubles, int], tuple[_Doubles, float]]
    keys: tuple[str, ...] = ()


_KINDS = {
    "default": _Kind(_default),
    "linear": _Kind(_linear),
    "llama3": _Kind(_llama3, ("low_freq_factor", "high_freq_factor")),
    "yarn": _Kind(
        _yarn,
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": _Kind(_longrope, ("attention_factor", "long_factor", "short_factor")),
    "proportional": _Kind(_proportional),
    "mrope": _Kind(_default),  # Qwen2.5-VL's name for the default
}
