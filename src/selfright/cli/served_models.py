"""Which models `selfright serve` is to pool, with the settings of each, and in how much memory."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from selfright.arguments import engine_options, values, vllm_only
from selfright.arguments.engine_args import AsyncEngineArgs
from selfright.arguments.flags import Flag, flag_named, spelled
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.server.models.listed import Listed
from selfright.server.options import FLAGS, ServerOptions
from selfright.system import host
from selfright.weights.hub.names import shown_name

_MOST_MODELS = 1024
_PINNED = Flag("pinned", values.switch, False)
_OWN_SERVER_OPTIONS = (
    *("default_chat_template_kwargs", "trust_request_chat_template", "enable_auto_tool_choice"),
    *("tool_call_parser", "reasoning_parser", "tool_parser_plugin", "reasoning_parser_plugin"),
    *("reasoning_effort_map", "exclude_tools_when_tool_choice_none", "enable_prompt_token_ids"),
    *("return_tokens_as_token_ids", "lora_modules", "max_num_queued_reqs", "sleep_idle_seconds"),
)
_SERVER_FLAGS = {flag.name: flag for flag in FLAGS}
_KNOWN = vllm_only.ENGINE_FLAGS | engine_options.FLAGS | _SERVER_FLAGS | {"pinned": _PINNED}
_FOR_ALL = {"device", "gpu_memory_utilization", "hf_token", *_SERVER_FLAGS} - {*_OWN_SERVER_OPTIONS}
_FOR_ONE = ("served_model_name", "tokenizer", "revision", "lora_modules")


def wants_a_pool(options: ServerOptions) -> bool:
    return bool(
        options.models
        or options.models_dir
        or options.models_max
        or options.models_memory
        or options.pinned_models
        or options.sleep_idle_seconds is not None
    )


def list_models(shared: dict[str, Any], options: ServerOptions) -> list[Listed]:
    """`shared` has the engine's options that were given for all, and perhaps one more `model`."""
    shared = dict(shared)
    entries = [{"model": shared.pop("model")}] if "model" in shared else []
    entries += options.models
    if options.models_dir:
        named = {os.path.realpath(os.path.expanduser(str(each["model"]))) for each in entries}
        found = _models_in(Path(options.models_dir))
        entries += [each for each in found if os.path.realpath(each["model"]) not in named]
    if not 1 <= len(entries) <= _MOST_MODELS:
        raise ConfigError(f"A server takes 1 to {_MOST_MODELS} models; got {len(entries)}.")
    for name in _FOR_ONE if len(entries) > 1 else ():
        if shared.get(name) or getattr(options, name, None):
            raise ConfigError(
                f"{spelled(name)} is for one model, and this server has {len(entries)}. Put it in "
                "that model's entry, under `models` in the --config file."
            )
    listed = []
    for entry in entries:
        try:
            listed.append(_listed(entry, shared, options))
        except ConfigError as error:
            raise ConfigError(f"The model {entry['model']}: {error}") from None
    _check_together(listed, options)
    return listed


def memory_budget(listed: list[Listed], options: ServerOptions) -> host.Limit:
    config = listed[0].config
    if config.backend == "cuda":
        if options.models_memory is None:
            raise ConfigError("On a GPU, --models-memory must say how much of it the models share.")
        return host.Limit(options.models_memory, "--models-memory")
    limit, share = host.memory_limit(), config.gpu_memory_utilization
    if options.models_memory is None:
        source = f"--gpu-memory-utilization {share:g} of {limit.source}"
        return host.Limit(int(share * limit.value), source)
    if options.models_memory > limit.value:
        raise ConfigError(
            f"--models-memory is {host.format_bytes(options.models_memory)}, but the limit is "
            f"{host.format_bytes(limit.value)}, set by {limit.source}."
        )
    return host.Limit(options.models_memory, "--models-memory")


def check_adapters(config: EngineConfig, options: ServerOptions) -> None:
    if options.lora_modules and not config.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora.")


def _models_in(folder: Path) -> list[dict[str, Any]]:
    from selfright.weights.files.layout import gguf_shards

    def is_gguf_model(path: Path) -> bool:
        is_first_part = path.suffix == ".gguf" and gguf_shards(path.name)[0] == path.name
        return is_first_part and not path.name.startswith("mmproj")

    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"--models-dir {folder} cannot be read: {error.strerror}.") from None
    found = [
        {"model": str(path), "served_model_name": [path.name.removesuffix(".gguf")]}
        for path in paths
        if is_gguf_model(path) or os.path.exists(path / "config.json") or any(path.glob("*.gguf"))
    ]
    if not found:
        raise ConfigError(
            f"--models-dir {folder} holds no model: no .gguf file, or folder with config.json."
        )
    return found


def _listed(entry: dict[str, Any], shared: dict[str, Any], options: ServerOptions) -> Listed:
    own: dict[str, Any] = {}
    for key, value in entry.items():
        flag, negated = flag_named(key, _KNOWN)
        if flag.name in _FOR_ALL:
            raise ConfigError(f"{key} is the whole server's: take it out of the model's entry.")
        own[flag.name] = not flag.read(value) if negated else flag.read(value)
    pinned = own.pop("pinned", False)
    options = replace(
        options, **{name: own.pop(name) for name in _OWN_SERVER_OPTIONS if name in own}
    )
    # One length for all is a ceiling: an embedder's context is shorter than a chat model's.
    longest = (
        None
        if "max_model_len" in own
        else _KNOWN["max_model_len"].read(shared.get("max_model_len"))
    )
    args = AsyncEngineArgs(**shared | {"max_model_len": None} | own)
    config = args.create_engine_config()
    check_adapters(config, options)
    if config.distributed_executor_backend == "ray":
        raise ConfigError("It would run on Ray, and only this host's memory can be shared.")
    names = config.served_model_names or (shown_name(config.model),)
    return Listed(
        config=structs.replace(config, served_model_names=names),
        options=options,
        pinned=pinned or bool({*names} & {*options.pinned_models}),
        longest_context=longest,
        log_stats=not args.disable_log_stats,
        log_requests=args.enable_log_requests,
    )


def _check_together(listed: list[Listed], options: ServerOptions) -> None:
    served = [name for each in listed for name in each.config.served_model_names]
    adapters = [adapter.lora_name for each in listed for adapter in each.options.lora_modules]
    for name, count in Counter(served + adapters).items():
        if count > 1:
            raise ConfigError(
                f"{count} models or adapters are named {name!r}. Give each its own "
                "served-model-name, under `models` in the --config file."
            )
    for name in options.pinned_models:
        if name not in served:
            raise ConfigError(
                f"--pinned-models names {name!r}, but there are: {', '.join(served)}."
            )
    pinned = sum(each.pinned for each in listed)
    if (options.models_max or len(listed)) < min(pinned + 1, len(listed)):
        raise ConfigError(
            f"--models-max {options.models_max} is too few: {pinned} of the {len(listed)} models "
            "are pinned, and any others need one more place."
        )
