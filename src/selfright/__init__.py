"""Selfright: an LLM engine that stays up, names the cause, and is fast on a CPU.

Each name is imported when first used, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "EngineArgs": "arguments.engine_args",
    "AsyncEngineArgs": "arguments.engine_args",
    "SamplingParams": "sampling_params",
    "PoolingParams": "pooling_params",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
    "RequestOutput": "outputs",
    "CompletionOutput": "outputs",
    "PoolingRequestOutput": "outputs",
    "ModelRegistry": "models.registry",
}

__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'selfright' has no attribute {name!r}")
    home = import_module(f"selfright.{_HOMES[name]}")
    return getattr(home, "AsyncLLM" if name == "AsyncLLMEngine" else name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
