"""vLLM's path to the engine's options: an alias, like those under selfright.v1."""

from selfright.arguments.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
