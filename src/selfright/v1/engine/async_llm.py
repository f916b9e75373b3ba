"""vLLM's path to AsyncLLM."""

from selfright.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
