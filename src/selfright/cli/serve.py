"""`selfright serve`. The order of its steps is what makes it fail early and start fast."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from ssl import SSLContext
from typing import Any

from selfright.arguments import secrets, values
from selfright.arguments.engine_args import AsyncEngineArgs
from selfright.arguments.flags import read_value, read_variable
from selfright.arguments.parser import read_command_line
from selfright.cli.served_models import check_adapters, list_models, memory_budget, wants_a_pool
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.server.http.listener import EVERY_ADDRESS, LOOPBACK, tls_context
from selfright.server.models.listed import Listed
from selfright.server.options import FLAGS, ServerOptions
from selfright.server.reload.first_process import FirstProcess
from selfright.server.reload.handover import VARIABLE, Successor
from selfright.system.exiting import exit_within
from selfright.system.host import Limit

_STOP_SECONDS = 3.0


def main(argv: list[str]) -> int:
    # Until the server takes over. As a container's first process, we would otherwise ignore it.
    signal.signal(signal.SIGTERM, _stop_starting)
    purpose = "Serve one model, or several, over the OpenAI and Anthropic APIs."
    model_help = "a hub name, a folder or a .gguf file; several share the server"
    shared, given = read_command_line(argv, "selfright serve", purpose, FLAGS, model_help, True)
    options = server_options(given)
    if wants_a_pool(options):
        listed = list_models(shared, options)
        run = partial(_serve_pool, listed, memory_budget(listed, options))
    else:
        args = AsyncEngineArgs(**shared)
        config = args.create_engine_config()
        check_adapters(config, options)
        run = partial(_serve_one, config, args)
    tls = tls_context(options)
    handover = os.environ.pop(VARIABLE, None)
    role = Successor(handover, options) if handover else FirstProcess(options)
    with closing(role.listener):
        failure = run(options, role, tls)
    return role.finish(failure)  # it ends the process only if no other server has taken over


def _serve_one(
    config: EngineConfig,
    args: AsyncEngineArgs,
    options: ServerOptions,
    role: FirstProcess | Successor,
    tls: SSLContext | None,
) -> Exception | None:
    from selfright.frontend.engine import Engine

    engine = Engine(config, not args.disable_log_stats, args.enable_log_requests)
    try:
        # The worker is loading the weights while the HTTP stack is imported.
        from selfright.server.lifecycle import serve
        from selfright.server.models.one import OneModel
        from selfright.server.service import Service

        return serve(lambda: OneModel(Service(engine, options)), options, role, tls)
    finally:
        engine.shutdown()


def _serve_pool(
    listed: list[Listed],
    budget: Limit,
    options: ServerOptions,
    role: FirstProcess | Successor,
    tls: SSLContext | None,
) -> Exception | None:
    from selfright.server.lifecycle import serve
    from selfright.server.models.pool import ModelPool

    return serve(lambda: ModelPool(options, listed, budget), options, role, tls)


def _stop_starting(*_: object) -> None:
    exit_within(_STOP_SECONDS, 0)  # the exception has to pass through whatever is downloading
    sys.exit(0)


def server_options(given: dict[str, Any]) -> ServerOptions:
    """From the values of FLAGS, with the checks and defaults that no one flag can make alone."""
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
    prompts = read_variable("VLLM_MAX_COMPLETION_PROMPTS", values.size.between(1))
    prompts = prompts or given["max_prompts"]
    return replace(ServerOptions(**given), api_key=keys, host=host, max_prompts=prompts)
