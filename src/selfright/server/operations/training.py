"""vLLM's routes for trainers: sleep, pause, and new weights from a folder on this host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.responses import Response

from selfright.frontend.training import Training
from selfright.protocol.errors import CheckpointError, ConfigError, RequestError
from selfright.server.http.fields import Body, to_body
from selfright.server.http.replies import json_reply
from selfright.server.operations.administration import DEV_MODE, check_permission
from selfright.server.routing import Call, Endpoint
from selfright.server.threads import in_own_thread


class _Sleep(Body, kw_only=True):
    level: int = 1
    mode: str = "abort"


class _Pause(Body, kw_only=True):
    mode: str = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class ReloadArguments(Body, kw_only=True):
    weights_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern="^[^\0]*$")] | None = (
        None
    )


class MethodRequest(Body, kw_only=True):
    """Only a method's name crosses HTTP, and never code."""

    method: Literal["reload_weights"]
    args: Annotated[list[str], Meta(max_length=0)] | None = None
    kwargs: ReloadArguments | None = None


async def _training(call: Call) -> Training:
    check_permission(DEV_MODE)
    if call.models.shares_memory:
        raise RequestError(
            "Models that are loaded on demand cannot pause, sleep or take new weights. Use "
            "/v1/models/unload, or a server of one model."
        )
    return (await call.pick(None)).engine.training


async def _run(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return await in_own_thread(partial(method, *arguments))
    except (CheckpointError, ConfigError) as error:
        raise RequestError(str(error)) from None


async def _sleep(call: Call) -> Response:
    training, query = await _training(call), to_body(dict(call.http.query_params), [_Sleep])
    await _run(training.sleep, query.level, query.mode)
    return json_reply({"status": "sleeping", "level": query.level})


async def _wake_up(call: Call) -> Response:
    tags = call.http.query_params.getlist("tags") or None
    is_awake = await _run((await _training(call)).wake_up, tags)
    return json_reply({"status": "awake" if is_awake else "sleeping", "tags": tags})


async def _is_sleeping(call: Call) -> Response:
    return json_reply({"is_sleeping": (await _training(call)).is_sleeping})


async def _pause(call: Call) -> Response:
    training, query = await _training(call), to_body(dict(call.http.query_params), [_Pause])
    mode = "wait" if query.wait_for_inflight_requests else query.mode
    await _run(training.pause, mode, query.clear_cache)
    return json_reply({"status": "paused"})


async def _resume(call: Call) -> Response:
    await _run((await _training(call)).resume)
    return json_reply({"status": "resumed"})


async def _is_paused(call: Call) -> Response:
    return json_reply({"is_paused": (await _training(call)).is_paused})


async def _call_method(call: Call, body: MethodRequest) -> Response:
    folder = body.kwargs and body.kwargs.weights_path
    await _run((await _training(call)).reload_weights, None, folder)
    return json_reply({"results": [None]})


async def _server_info(call: Call) -> Response:
    """The part of vLLM's configuration from which a trainer decides how to send its updates."""
    check_permission(DEV_MODE)
    config = call.models.find(call.http.query_params.get("model")).config
    adapters = {"max_loras": config.max_loras, "max_lora_rank": config.max_lora_rank}
    sizes = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    described = {
        "model_config": {
            "quantization": config.quantization,
            "logprobs_mode": config.logprobs_mode,
        },
        "lora_config": adapters if config.enable_lora else None,
        "parallel_config": {name: getattr(config, name) for name in sizes},
        "weight_transfer_config": None,
    }
    return json_reply({"vllm_config": described})


_Route = partial(Endpoint, needs_model=False)
ROUTES = [
    _Route("POST", "/sleep", _sleep, "Free the model's memory"),
    _Route("POST", "/wake_up", _wake_up, "Load it again"),
    _Route("GET", "/is_sleeping", _is_sleeping, "Whether it is asleep"),
    _Route("POST", "/pause", _pause, "Stop generating"),
    _Route("POST", "/resume", _resume, "Go on generating"),
    _Route("GET", "/is_paused", _is_paused, "Whether it is paused"),
    _Route("POST", "/collective_rpc", _call_method, "Take new weights", (MethodRequest,)),
    _Route("GET", "/server_info", _server_info, "The settings that a trainer checks"),
]
