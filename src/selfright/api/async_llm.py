"""The engine for asyncio: vLLM's `AsyncLLM`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from selfright.api.training import AsyncTrainingMethods
from selfright.api.wrapper import EngineWrapper
from selfright.frontend.engine import Engine
from selfright.frontend.stream import OutputStream
from selfright.protocol.errors import EngineDeadError
from selfright.sampling_params import SamplingParams

if TYPE_CHECKING:
    from selfright.frontend.engine import Params
    from selfright.inputs import PromptType
    from selfright.lora.request import LoRARequest
    from selfright.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
    from selfright.pooling_params import PoolingParams


# Up to this many characters or items, preparing a request is quicker than a trip to a thread.
_INLINE_SIZE = 2048
# Enough that a few slow schemas or downloads leave threads for everyone else.
_PREPARING_THREADS = 16


class AsyncLLM(EngineWrapper, AsyncTrainingMethods):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "selfright-prepare")

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Leaving the iteration early, or cancelling it, aborts the request."""
        return self._outputs(prompt, sampling_params, request_id, lora_request, priority)

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        return self._outputs(prompt, pooling_params, request_id, lora_request, priority)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Raises RequestError, with the reason, if the adapter does not fit the model."""
        await self._off_loop(self.engine.add_lora, lora_request)
        return True

    async def abort(self, request_id: str | Iterable[str]) -> None:
        for name in [request_id] if isinstance(request_id, str) else request_id:
            self.engine.abort(name)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        self.engine.reset_prefix_cache()
        return True

    async def check_health(self) -> None:
        """Raises once the engine has stopped for good. A recovery is not a failure."""
        if self.errored:
            raise EngineDeadError(str(self.engine.failure or "The engine has been shut down."))

    @property
    def errored(self) -> bool:
        return self.engine.supervisor.stopped.done()

    @property
    def is_running(self) -> bool:
        return not self.errored

    async def _outputs(
        self,
        prompt: PromptType,
        params: Params,
        request_id: str,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> AsyncGenerator[Any, None]:
        options: dict[str, Any] = {"lora_request": lora_request, "priority": priority}
        prepare = partial(self.engine.prepare, prompt, params, request_id, **options)
        is_light = _prompt_is_light(prompt) and _params_are_light(params) and not lora_request
        request = prepare() if is_light else await self._off_loop(prepare)
        stream = OutputStream(self.engine, [request])
        try:
            async for _, output in stream:
                yield output
        finally:
            stream.abort()

    async def _off_loop(self, function: Any, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))


def _prompt_is_light(prompt: Any) -> bool:
    if isinstance(prompt, Mapping):
        if prompt.get("multi_modal_data"):
            return False
        return all(_is_small(part) for part in prompt.values())
    return _is_small(prompt)


def _params_are_light(params: object) -> bool:
    if not isinstance(params, SamplingParams):
        return True
    lists = (params.stop, params.stop_token_ids, params.logit_bias, params.allowed_token_ids)
    return not (params.structured_outputs or params.bad_words) and all(map(_is_small, lists))


def _is_small(value: object) -> bool:
    return not isinstance(value, Sized) or len(value) <= _INLINE_SIZE
