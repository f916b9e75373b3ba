"""Reads the command line of `chat` or `complete`, and opens the model that it names."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from selfright.arguments import engine_options, secrets, values
from selfright.arguments.engine_args import AsyncEngineArgs, EngineArgs
from selfright.arguments.flags import Flag, spelled
from selfright.arguments.parser import parse_command_line
from selfright.cli.talking.model import Model
from selfright.protocol.errors import ConfigError
from selfright.sampling_params import SamplingParams

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine

_DEFAULT_URL = "http://localhost:8000/v1"
_SAMPLING = [
    Flag("temperature", values.number, None, "0 always picks the likeliest token"),
    Flag("top_p", values.number, None, "draw from the likeliest tokens that add up to this"),
    Flag("top_k", values.integer, None, "draw from this many tokens"),
    Flag("min_p", values.number, None, "drop tokens under this share of the likeliest one's odds"),
    Flag("repetition_penalty", values.number, None, "above 1, against tokens already seen"),
    Flag("presence_penalty", values.number, None, "against tokens already in the reply"),
    Flag("frequency_penalty", values.number, None, "the same, for each time that they occur"),
    Flag("seed", values.integer, None, "the same seed gives the same reply (default: a new one)"),
    Flag("stop", values.texts, None, "texts that end the reply"),
    Flag("min_tokens", values.size, None, "the shortest reply"),
    Flag("max_tokens", values.size, None, "the longest reply"),
]
_SERVER = [
    Flag("url", values.text, None, f"a running server (default, with no MODEL: {_DEFAULT_URL})"),
    Flag("model_name", values.text, None, "the server's model (default: its first)", "--model"),
    Flag("api_key", values.text, None, "the server's key (default: VLLM_API_KEY)"),
]
_MODEL_HELP = "a hub name or URL, a folder or a .gguf file, to run here; without it, a server's"


def parse(
    argv: Sequence[str], command: str, purpose: str, own: Sequence[Flag]
) -> tuple[EngineArgs, dict[str, Any]]:
    flags = [*_SAMPLING, *_SERVER, *own]
    prog = f"selfright {command}"
    return parse_command_line(argv, prog, purpose, flags, AsyncEngineArgs, _MODEL_HELP)


def open_model(args: EngineArgs, given: dict[str, Any]) -> Model:
    """Returns as soon as a worker is on its way."""
    sampling = {flag.name: given[flag.name] for flag in _SAMPLING if given[flag.name] is not None}
    SamplingParams(**dict(sampling, max_tokens=given["max_tokens"]))  # a bad value fails at once
    if args.model and not given["url"]:
        return _open_here(args, given, sampling)
    return _open_on_server(args, given, sampling)


def quiet_engine(args: EngineArgs) -> Engine:
    from selfright.frontend.engine import Engine

    config = args.create_engine_config()  # it logs the options that have no effect
    # The engine's account of its start would bury the reply. The worker reads the variable.
    if not os.environ.get("VLLM_LOGGING_LEVEL") and not args.enable_log_requests:
        os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"
        logging.getLogger("selfright").setLevel(logging.WARNING)
    return Engine(config, log_requests=args.enable_log_requests)


def _open_here(args: EngineArgs, given: dict[str, Any], sampling: dict[str, Any]) -> Model:
    from selfright.cli.talking.local_model import LocalModel

    for name in ("model_name", "api_key"):
        if given[name] is not None:
            raise ConfigError(f"{spelled(name)} is for a server. Drop it, or add --url.")
    engine = quiet_engine(args)
    return LocalModel(
        engine, sampling, given.get("chat_template_kwargs"), given.get("reasoning_parser")
    )


def _open_on_server(args: EngineArgs, given: dict[str, Any], sampling: dict[str, Any]) -> Model:
    from selfright.bench.openai_client import OpenAIClient
    from selfright.cli.talking.remote_model import RemoteModel

    unset = AsyncEngineArgs(args.model)
    local = [name for name in engine_options.FLAGS if getattr(args, name) != getattr(unset, name)]
    local += ["reasoning_parser"] if given.get("reasoning_parser") else []
    if local or args.ignored:
        what = spelled(local[0]) if local else "An option of the engine"
        raise ConfigError(f"{what} cannot change a running server. Name a MODEL, and no --url.")
    if args.model and given["model_name"] not in (None, args.model):
        raise ConfigError(f"Two models were named: {args.model!r} and {given['model_name']!r}.")
    client = OpenAIClient(given["url"] or _DEFAULT_URL, secrets.clients_key(given["api_key"]))
    name = given["model_name"] or args.model
    return RemoteModel(client, name, sampling, given.get("chat_template_kwargs"))
