"""Reads vLLM's options for pooling models."""

from __future__ import annotations

from typing import Any

from selfright.arguments import values
from selfright.arguments.engine_options import EngineOptions
from selfright.arguments.flags import read_value
from selfright.protocol.config import PoolerConfig
from selfright.protocol.errors import ConfigError

_KINDS = {
    "pooling_type": values.choice("cls", "mean", "last"),
    "use_activation": values.switch,
    "dimensions": values.integer.between(1, 2**31 - 1),
}
_TASKS = values.choice("embed", "classify", "token_embed", "token_classify")
_OTHER_NAMES = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}


def pooling_options(args: EngineOptions) -> dict[str, Any]:
    """EngineConfig's runner, convert, pooler and pooling_task."""
    convert = "auto" if args.convert == "none" else args.convert
    if args.runner == "generate" and convert != "auto":
        raise ConfigError(
            "--runner and --convert ask both to generate and to pool. One server does one of the "
            "two: give only --runner."
        )
    options = dict(args.pooler_config or {})
    task = options.pop("task", None)
    return {
        "runner": args.runner if convert == "auto" else "pooling",
        "convert": convert,
        "pooler": _pooler(options),
        "pooling_task": task and read_value("--pooler-config's task", _TASKS, task),
    }


def _pooler(options: dict[str, Any]) -> PoolerConfig:
    found = {}
    for key, value in options.items():
        name = _OTHER_NAMES.get(key, key)
        if name in _KINDS and value is not None:
            value = read_value(f"--pooler-config's {key}", _KINDS[name], value)
            found[name] = value.upper() if name == "pooling_type" else value
        elif key in ("activation", "softmax"):
            raise ConfigError(f"--pooler-config has no {key!r}. In its place, use use_activation.")
        elif value:
            raise ConfigError(
                f"--pooler-config's {key!r} is not supported. It takes task, {', '.join(_KINDS)}."
            )
    return PoolerConfig(**found)
