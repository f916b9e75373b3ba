"""vLLM's classes for JSON options. The engine honours, logs or refuses them as it does a dict."""

from __future__ import annotations

from typing import Any


class _OptionGroup(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This {type(self).__name__} was given no {name}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class AttentionConfig(_OptionGroup):
    pass


class CompilationConfig(_OptionGroup):
    pass


class PoolerConfig(_OptionGroup):
    pass


class ProfilerConfig(_OptionGroup):
    pass


class StructuredOutputsConfig(_OptionGroup):
    pass
