"""vLLM's path to AsyncLLM."""

from selfright.frontend.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
