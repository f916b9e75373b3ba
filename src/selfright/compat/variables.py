"""vLLM's `envs`: environment variables as attributes, read at each use."""

from __future__ import annotations

import os
from typing import Any

import platformdirs

from selfright.arguments import values
from selfright.arguments.flags import read_variable

VLLM_USE_RUST_FRONTEND = False  # there is one front end, whatever the environment says

_KINDS_AND_DEFAULTS = {
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": (values.switch, False),
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": (values.switch, False),
    "VLLM_API_KEY": (values.text, None),
    "VLLM_ASSETS_CACHE": (values.path, None),
    "VLLM_CPU_KVCACHE_SPACE": (values.number, None),
    "VLLM_CPU_OMP_THREADS_BIND": (values.text, "auto"),
    "VLLM_HOST_IP": (values.text, ""),
    "VLLM_LOGGING_LEVEL": (values.text, "INFO"),
    "VLLM_USE_MODELSCOPE": (values.switch, False),
}


def __getattr__(name: str) -> Any:
    if name not in _KINDS_AND_DEFAULTS:
        raise AttributeError(name)
    value = read_variable(name, *_KINDS_AND_DEFAULTS[name])
    if name == "VLLM_ASSETS_CACHE":  # found only now: a user with no home can read the others
        return os.path.expanduser(value or platformdirs.user_cache_path("vllm") / "assets")
    return value
