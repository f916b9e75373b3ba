"""Small helpers that scripts take from vLLM."""

from __future__ import annotations

import enum
import gc
import logging
import secrets
import socket
from collections.abc import Sequence

from selfright.compat import variables
from selfright.system import log


class UsageContext(str, enum.Enum):
    """Labels vLLM's usage reports. Selfright sends none."""

    UNKNOWN_CONTEXT = "UNKNOWN_CONTEXT"
    LLM_CLASS = "LLM_CLASS"
    API_SERVER = "API_SERVER"
    OPENAI_API_SERVER = "OPENAI_API_SERVER"
    OPENAI_BATCH_RUNNER = "OPENAI_BATCH_RUNNER"
    ENGINE_CONTEXT = "ENGINE_CONTEXT"


def free_engines(shutdown_ray: bool = False) -> None:
    """Ends the engines that a script has dropped. Their ranks, here or on Ray, go with them."""
    gc.collect()
    if shutdown_ray:
        import ray

        ray.shutdown()


def init_logger(name: str) -> logging.Logger:
    """A logger that writes where the engine's does."""
    log.configure()
    return log.get_logger(name)


def random_uuid() -> str:
    return secrets.token_hex(8)


def get_open_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # free on every address; nothing listens
        return int(probe.getsockname()[1])


def get_ip() -> str:
    """VLLM_HOST_IP, or else the address of this host's name."""
    return str(variables.VLLM_HOST_IP or socket.gethostbyname(socket.gethostname()))


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *(["..."] if len(embeds) > 4 else [])]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
