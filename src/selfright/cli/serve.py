"""`selfright serve`. The order of its steps is what makes it fail early and start fast."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import closing
from dataclasses import replace
from typing import Any

from selfright.arguments import secrets
from selfright.arguments.engine_args import AsyncEngineArgs
from selfright.arguments.flags import read_value
from selfright.arguments.parser import parse_command_line
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.server.http.listener import EVERY_ADDRESS, LOOPBACK, tls_context
from selfright.server.options import FLAGS, ServerOptions
from selfright.server.reload.first_process import FirstProcess
from selfright.server.reload.handover import VARIABLE, Successor
from selfright.system.exiting import exit_within

_STOP_SECONDS = 3.0


def main(argv: list[str]) -> int:
    # Until the server takes over. As a container's first process, we would otherwise ignore it.
    signal.signal(signal.SIGTERM, _stop_starting)
    purpose = "Serve a model over the OpenAI and Anthropic APIs."
    engine_args, given = parse_command_line(
        argv, "selfright serve", purpose, FLAGS, AsyncEngineArgs
    )
    config = engine_args.create_engine_config()
    options = server_options(given, config)
    tls = tls_context(options)
    handover = os.environ.pop(VARIABLE, None)
    role = Successor(handover, options) if handover else FirstProcess(options)
    failure = None
    with closing(role.listener):
        from selfright.frontend.engine import Engine

        engine = Engine(config, not engine_args.disable_log_stats, engine_args.enable_log_requests)
        try:
            # The worker is loading the weights while the HTTP stack is imported.
            from selfright.server.lifecycle import serve

            serve(engine, options, role, tls)
        except Exception as error:  # it ends the process only if no other server has taken over
            failure = error
        finally:
            engine.shutdown()
    return role.finish(failure)


def _stop_starting(*_: object) -> None:
    exit_within(_STOP_SECONDS, 0)  # the exception has to pass through whatever is downloading
    sys.exit(0)


def server_options(given: dict[str, Any], config: EngineConfig) -> ServerOptions:
    """From the values of FLAGS, with the checks and defaults that no one flag can make alone."""
    if given["lora_modules"] and not config.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora.")
    if given["allow_credentials"] and {"*", "null"} & set(given["allowed_origins"] or ["*"]):
        raise ConfigError(
            "--allow-credentials needs --allowed-origins to list each site. Otherwise any site "
            "could call this server with its visitors' cookies."
        )
    keys = given["api_key"]
    if not keys and "VLLM_API_KEY" in os.environ:
        keys = read_value("VLLM_API_KEY", secrets.keys, os.environ["VLLM_API_KEY"])
    host = (given["host"] or "").strip() or os.environ.get("SELFRIGHT_HOST", "").strip()
    host = host or (EVERY_ADDRESS if keys else LOOPBACK)
    return replace(ServerOptions(**given), api_key=keys, host=host)
