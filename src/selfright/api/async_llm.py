"""The engine for asyncio: vLLM's AsyncLLM, and the streams that the server reads."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from selfright.frontend.engine import Engine
from selfright.protocol.errors import ConfigError, EngineDeadError, RequestError, SelfrightError
from selfright.sampling_params import SamplingParams
from selfright.system.log import get_logger

if TYPE_CHECKING:
    from selfright.frontend.engine import Params
    from selfright.frontend.requests.request import Request
    from selfright.inputs import PromptType
    from selfright.lora.request import LoRARequest
    from selfright.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
    from selfright.pooling_params import PoolingParams
    from selfright.text.tokenization.tokenizer import Tokenizer

logger = get_logger(__name__)

# Up to this many characters or items, preparing a request is quicker than a trip to a thread.
_INLINE_SIZE = 2048
# Enough that a few slow schemas or downloads leave threads for everyone else.
_PREPARING_THREADS = 16


class OutputStream:
    """One request's outputs. Dropping it aborts the request.

    Waiting for the next output may be cancelled without losing anything. If the request fails,
    the output that it had made comes first, and then its error is raised.
    """

    def __init__(self, engine: Engine, request: Request) -> None:
        self.request_id = request.request_id
        self.prompt_token_ids = request.prompt_token_ids
        self._engine = engine
        self._request = request
        self._news = asyncio.Event()
        self._ended = False
        request.loop, request.notify = asyncio.get_running_loop(), self._news.set

    def __aiter__(self) -> OutputStream:
        return self

    async def __anext__(self) -> Any:
        """A RequestOutput, or a pooling request's one PoolingRequestOutput."""
        while not self._ended:
            self._news.clear()
            try:
                output = self._request.take(raise_error=True)
            except SelfrightError:
                self._ended = True
                raise
            if output is not None:
                self._ended = output.finished
                return output
            await self._news.wait()
        raise StopAsyncIteration

    def abort(self) -> None:
        if not self._request.finished:
            self._engine.supervisor.abort([self._request])

    __del__ = abort


class AsyncLLM:
    def __init__(self, engine: Engine, log_requests: bool = False) -> None:
        """The engine may still be loading."""
        self.engine = engine
        self._log_requests = log_requests
        self._started = False
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "selfright-prepare")

    @classmethod
    def from_engine_args(cls, engine_args: Any, usage_context: object = None) -> AsyncLLM:
        """Returns once the model has loaded, or raises with the reason why it cannot.

        `usage_context` labels vLLM's usage reports. Selfright sends none.
        """
        engine = Engine(
            engine_args.create_engine_config(), log_stats=not engine_args.disable_log_stats
        )
        engine.wait_ready()
        return cls(engine, engine_args.enable_log_requests)

    async def wait_ready(self) -> None:
        if self._started or self.engine.healthy:
            self._started = True
            return
        # No thread waits for the worker, or a cancelled wait would hold up the process's exit.
        try:
            await self._off_loop(getattr, self.engine, "tokenizer")
        except Exception:
            self.engine.shutdown()
            raise
        await asyncio.wrap_future(self.engine.supervisor.started)
        self.engine.wait_ready()
        self._started = True

    async def wait_dead(self) -> Exception | None:
        """Returns when the engine has stopped: with the cause, or None if it was shut down."""
        return await asyncio.wrap_future(self.engine.supervisor.stopped)

    async def prepare(
        self,
        prompt: PromptType,
        params: Params,
        request_id: str,
        **options: Any,
    ) -> Request:
        """As Engine.prepare, but anything slow is done away from the event loop."""
        await self.wait_ready()
        prepare = partial(self.engine.prepare, prompt, params, request_id, **options)
        if (
            _prompt_is_light(prompt)
            and _params_are_light(params)
            and not options.get("lora_request")
        ):
            return prepare()
        request: Request = await self._off_loop(prepare)
        return request

    def start(
        self, requests: Sequence[Request], queue_limit: int | None = None
    ) -> list[OutputStream]:
        """Starts all of the requests, or raises UnavailableError and starts none.

        `queue_limit` is the most sequences that may wait, though an idle engine refuses nothing.
        """
        streams = [OutputStream(self.engine, request) for request in requests]
        self.engine.supervisor.submit(requests, queue_limit)
        for request in requests if self._log_requests else ():
            name, length = request.request_id, len(request.prompt_token_ids)
            logger.info("Request %r: %d prompt tokens, %.1000r", name, length, request.params)
        return streams

    async def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: Params,
        *,
        queue_limit: int | None = None,
        **options: Any,
    ) -> OutputStream:
        """Unlike `generate`, this refuses a bad request before anything is iterated."""
        request = await self.prepare(prompt, params, request_id, **options)
        return self.start([request], queue_limit)[0]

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
        await self.wait_ready()
        await self._off_loop(self.engine.add_lora, lora_request)
        return True

    async def scale(self, replicas: int, drain_seconds: float = 120.0) -> None:
        """As Engine.scale. Raises RequestError if that many do not fit."""
        await self.wait_ready()
        try:
            await asyncio.wrap_future(self.engine.scale(replicas, drain_seconds))
        except ConfigError as error:
            raise RequestError(str(error), "new_data_parallel_size") from None

    async def abort(self, request_id: str | Iterable[str]) -> None:
        for name in [request_id] if isinstance(request_id, str) else request_id:
            self.engine.abort(name)

    def get_tokenizer(self) -> Tokenizer:
        tokenizer = self.engine.tokenizer
        if tokenizer is None:
            raise ValueError("There is no tokenizer, because skip_tokenizer_init is set.")
        return tokenizer

    async def reset_prefix_cache(self) -> bool:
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

    async def drain(self, seconds: float) -> None:
        """Refuses new work at once. After `seconds`, open streams raise UnavailableError."""
        self.engine.supervisor.drain(seconds)
        await asyncio.wrap_future(self.engine.supervisor.drained)

    def shutdown(self) -> None:
        self.engine.shutdown()

    async def _outputs(
        self,
        prompt: PromptType,
        params: Params,
        request_id: str,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> AsyncGenerator[Any, None]:
        stream = await self.add_request(
            request_id, prompt, params, lora_request=lora_request, priority=priority
        )
        try:
            async for output in stream:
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
