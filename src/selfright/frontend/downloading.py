"""Fetches what an engine is to run, and refuses what it can before the weights come."""

from __future__ import annotations

import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from selfright.frontend.processes.local import worker_environment
from selfright.models.registry import ModelRegistry
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.protocol.messages import Fault
from selfright.system.children import module_command

_PLAN_SECONDS = 120


def with_local_paths(config: EngineConfig) -> EngineConfig:
    from selfright.weights.hub.names import shown_name
    from selfright.weights.hub.resolution import resolve, resolve_model

    local = partial(resolve, download_dir=config.download_dir, load_format=config.load_format)
    tokenizer = None
    if config.tokenizer not in (None, config.model) and not config.skip_tokenizer_init:
        tokenizer = str(local(str(config.tokenizer), weights=False))
    model = str(resolve_model(config, partial(_check, replace(config, tokenizer=tokenizer))))
    speculative = config.speculative
    if speculative and speculative.model:
        draft = local(speculative.model, check=check_support)
        speculative = replace(speculative, model=str(draft))
    return replace(
        config,
        model=model,
        tokenizer=tokenizer,
        speculative=speculative,
        served_model_names=config.served_model_names or (shown_name(config.model),),
    )


def check_support(path: Path, weight_bytes: int) -> None:
    """For a model whose options, and perhaps whose host, are not known yet."""
    _preflight(EngineConfig(model=str(path), language_model_only=True))


def _check(config: EngineConfig, path: Path, weight_bytes: int) -> None:
    from selfright.frontend.requests.generation_config import check_options
    from selfright.text.tokenization.tokenizer import Tokenizer

    config = replace(config, model=str(path), speculative=None)
    if config.distributed_executor_backend == "ray":  # it will run on other hosts
        _preflight(config)
    else:
        _preflight(config, weight_bytes)
    check_options(ModelRegistry.attach(config))
    if not config.skip_tokenizer_init:
        Tokenizer.load(config.tokenizer or config.model, config.chat_template)


def _preflight(config: EngineConfig, *weight_bytes: int) -> None:
    """In a child, as all model code is. If that fails in any other way, the start will say why."""
    with suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            module_command("selfright.worker.start.preflight", *weight_bytes),
            input=msgspec.json.encode(ModelRegistry.attach(config)),
            capture_output=True,
            env=worker_environment(),
            timeout=_PLAN_SECONDS,
        )
        if answer.returncode == 0 and answer.stdout.startswith(b"{"):
            fault = msgspec.json.decode(answer.stdout, type=Fault)
            raise (CheckpointError if fault.type == "CheckpointError" else ConfigError)(
                fault.message
            )
