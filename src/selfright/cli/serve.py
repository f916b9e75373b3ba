"""`selfright serve`. The order of its steps is what makes it fail early and start fast."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace
from typing import Any

from selfright.arguments.parser import parse_command_line
from selfright.config import EngineConfig
from selfright.errors import ConfigError
from selfright.server.listener import listen, tls_context
from selfright.server.options import FLAGS, ServerOptions


def main(argv: list[str]) -> int:
    # Until the server takes over. As a container's first process, we would otherwise ignore it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    engine_args, given = parse_command_line(
        argv, "selfright serve", "Serve a model over the OpenAI and Anthropic APIs.", FLAGS
    )
    config = engine_args.create_engine_config()
    options = server_options(given, config)
    tls = tls_context(options)
    with listen(options.host, options.port) as listener:
        from selfright.frontend.engine import Engine

        engine = Engine(config, log_stats=not engine_args.disable_log_stats)
        try:
            # The worker is loading the weights while the HTTP stack is imported.
            from selfright.server.lifecycle import serve

            serve(engine, options, listener, tls, engine_args.enable_log_requests)
        finally:
            engine.shutdown()
    return 0


def server_options(given: dict[str, Any], config: EngineConfig) -> ServerOptions:
    """From the values of FLAGS, with the checks that no one flag can make alone."""
    if given["lora_modules"] and not config.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora.")
    return replace(ServerOptions(**given), api_key=_api_keys(given["api_key"]))


def _api_keys(given: list[str]) -> list[str]:
    if not all(key.strip() for key in given):
        raise ConfigError("--api-key is empty, perhaps from an unset variable. Give it a key.")
    from_environment = os.environ.get("VLLM_API_KEY", "")
    return [key.strip() for key in given or [from_environment] if key.strip()]
