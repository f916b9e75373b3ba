"""Selfright: an LLM engine that stays up, names the cause, and is fast on a CPU.

Each name is imported when first used, so that importing the package costs nothing.
"""

import sys
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "LLMEngine": "api.llm_engine",
    "EngineArgs": "arguments.engine_args",
    "AsyncEngineArgs": "arguments.engine_args",
    "SamplingParams": "sampling_params",
    "PoolingParams": "pooling_params",
    "PromptType": "inputs",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
    "RequestOutput": "outputs",
    "CompletionOutput": "outputs",
    "PoolingOutput": "outputs",
    "PoolingRequestOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "ClassificationOutput": "outputs",
    "ClassificationRequestOutput": "outputs",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "ModelRegistry": "models.registry",
    "as_vllm": "compat.environment",
}

__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'selfright' has no attribute {name!r}")
    home = import_module(f"selfright.{_HOMES[name]}")
    return getattr(home, "AsyncLLM" if name == "AsyncLLMEngine" else name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


class _VllmPaths:
    """Last of the import system's finders: answers vLLM's paths, which have no files here."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Any:
        if not name.startswith("selfright.") or name.startswith("selfright.compat"):
            return None
        return import_module("selfright.compat.importing").own_spec(name)


sys.meta_path.append(_VllmPaths)
