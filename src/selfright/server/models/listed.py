"""What the command line says of a server's models. It is read before any worker is spawned."""

from __future__ import annotations

from dataclasses import dataclass

from selfright.protocol.config import EngineConfig
from selfright.server.options import ServerOptions


@dataclass(frozen=True, kw_only=True)
class Listed:
    config: EngineConfig  # with its served names
    options: ServerOptions
    pinned: bool = False
    longest_context: int | None = None  # a --max-model-len that was given for all the models
    log_stats: bool = False
    log_requests: bool = False
