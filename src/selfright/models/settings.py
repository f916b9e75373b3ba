"""Typed access to config.json. Every error names its key."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from selfright.protocol.errors import CheckpointError

if TYPE_CHECKING:
    from selfright.ops import Activation

# Far above any real model, and low enough that a damaged config cannot exhaust memory or time.
_MAX_SIZE = 2**24
_MAX_COUNT = 4096
_MAX_PIXELS = 2**28
_MAX_NUMBER = 1e15

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

_keys_read: ContextVar[set[str] | None] = ContextVar("keys_read", default=None)


@contextmanager
def noting_keys() -> Iterator[set[str]]:
    """Collects the path of each key that config.json is asked for, whether or not it is there."""
    keys: set[str] = set()
    token = _keys_read.set(keys)
    try:
        yield keys
    finally:
        _keys_read.reset(token)


class Settings:
    """A key that is absent or null takes the default; with no default, it is required."""

    def __init__(
        self, values: Mapping[str, Any], path: str = "", file: str = "config.json"
    ) -> None:
        self.values = values
        self._file = file
        self._path = path

    def has(self, key: str) -> bool:
        if (keys := _keys_read.get()) is not None and self._file == "config.json":
            keys.add(self._path + key)
        return self.values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        """A width or a length."""
        kind = Annotated[int, msgspec.Meta(ge=1, le=_MAX_SIZE)]
        return int(self._get(key, default, kind, f"a whole number from 1 to {_MAX_SIZE}"))

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.has(key) else None

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """A number of layers, heads or experts."""
        kind = Annotated[int, msgspec.Meta(ge=least, le=_MAX_COUNT)]
        return int(self._get(key, default, kind, f"a whole number from {least} to {_MAX_COUNT}"))

    def number(self, key: str, default: float | None = None) -> float:
        kind = Annotated[float, msgspec.Meta(ge=1 / _MAX_NUMBER, le=_MAX_NUMBER)]
        description = f"a number from {1 / _MAX_NUMBER:g} to {_MAX_NUMBER:g}"
        return float(self._get(key, default, kind, description))

    def area(self, key: str, default: int) -> int:
        kind = Annotated[int, msgspec.Meta(ge=1, le=_MAX_PIXELS)]
        return int(self._get(key, default, kind, f"a number of pixels from 1 to {_MAX_PIXELS}"))

    def token_id(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, Annotated[int, msgspec.Meta(ge=0)], "a token's id"))

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, default, str, "a string"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def items(self, key: str, kind: type[Any], default: list[Any] | None = None) -> list[Any]:
        return list(self._get(key, default, list[kind], f"a list of {kind.__name__}"))  # type: ignore[valid-type]

    def choice(self, key: str, known: Mapping[str, Any], default: str) -> str:
        value = self.text(key, default)
        if value not in known:
            raise self.error(key, f"the known kinds are {', '.join(known)}")
        return value

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)]

    def section(self, key: str) -> Settings:
        """A nested object, empty if it is absent."""
        values = self._get(key, {}, dict[str, Any], "an object")
        return Settings(values, f"{self._path}{key}.", self._file)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """Fills in absent keys only: null often switches a feature off."""
        return Settings({**defaults, **self.values}, self._path, self._file)

    def only(self, key: str, *supported: object) -> None:
        """Refuses a key that would change results, unless it is unset or has a supported value."""
        if self.has(key) and self.values[key] not in supported:
            known = " or ".join(msgspec.json.encode(value).decode() for value in supported)
            raise self.error(
                key,
                f"Selfright supports only {known or 'models without it'}. Use another model, or "
                "take the key out and accept that the results will differ",
            )

    def only_keys(self, *known: str) -> None:
        for key in self.values:
            if key not in known:
                self.only(key)

    def error(self, key: str, problem: str) -> CheckpointError:
        found = reprlib.repr(self.values[key]) if self.has(key) else "missing"
        return CheckpointError(f"In {self._file}, {self._path}{key} is {found}: {problem}.")

    def _get(self, key: str, default: object, kind: Any, description: str) -> Any:
        if not self.has(key) and default is not None:
            return default
        try:
            return msgspec.convert(self.values.get(key), kind)
        except msgspec.ValidationError:
            raise self.error(key, f"it must be {description}") from None


def split_architecture(name: str) -> tuple[str, str]:
    """Its family and its kind of head: "Bert" and "ForSequenceClassification"."""
    match = re.fullmatch(r"(.*?)(?:Text)?(LMHeadModel|Model|For[A-Z]\w*)", name)
    return (match[1], match[2]) if match else (name, "")


def text_settings(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """The language model's settings, which a multimodal checkpoint nests."""
    settings = Settings(config)
    if settings.has("text_config"):
        settings = settings.section("text_config")
    return settings.with_defaults(defaults)
