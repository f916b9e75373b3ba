"""The engine, step by step: vLLM's `LLMEngine`."""

from __future__ import annotations

import itertools
import queue
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from selfright.api.offline import read_tokenization, truncated
from selfright.api.refused import refuse
from selfright.api.training import TrainingMethods, model_executor
from selfright.api.wrapper import EngineWrapper
from selfright.frontend.engine import Engine
from selfright.protocol import checks
from selfright.protocol.errors import EngineDeadError, SelfrightError, UnavailableError
from selfright.sampling_params import RequestOutputKind

if TYPE_CHECKING:
    from selfright.frontend.metrics import Metric
    from selfright.frontend.requests.request import Request
    from selfright.inputs import PromptType
    from selfright.lora.request import LoRARequest
    from selfright.pooling_params import PoolingParams
    from selfright.sampling_params import SamplingParams

# While no request streams, a step waits only this long, so that its caller can add more.
_QUIET_STEP_SECONDS = 0.02


class LLMEngine(EngineWrapper, TrainingMethods):
    """The model keeps running between steps, so one step may bring several tokens of a request.

    One thread at a time may add, abort and step.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._keys = itertools.count()  # not the requests' ids, which may repeat
        self._unfinished: dict[int, Request] = {}
        self._ready: queue.SimpleQueue[int] = queue.SimpleQueue()

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        """Starts the request, or raises RequestError. `arrival_time` counts only in its metrics."""
        checks.instance("request_id", request_id, str)
        if trace_headers:
            refuse("trace_headers", "Only the HTTP server sends traces")
        add_special_tokens, truncation = read_tokenization(tokenization_kwargs)
        request = self.engine.prepare(
            prompt,
            truncated(params, truncation),
            request_id,
            priority=priority,
            add_special_tokens=add_special_tokens,
            lora_request=lora_request,
        )
        if arrival_time is not None:
            request.timings.arrival_time = checks.number("arrival_time", arrival_time, 0, 2**40)
            request.arrived_at = time.monotonic() - max(time.time() - arrival_time, 0)
        key = next(self._keys)
        request.notify = partial(self._ready.put, key)
        self.engine.submit([request])
        self._unfinished[key] = request
        return request_id

    def step(self) -> list[Any]:
        """Waits for news, and returns one output for each request that has any, oldest first.

        A generation that fails alone has the finish_reason "error". Any other failure is raised.
        """
        while self._unfinished:
            streams = any(map(_streams, self._unfinished.values()))
            try:
                keys = {self._ready.get(timeout=None if streams else _QUIET_STEP_SECONDS)}
            except queue.Empty:
                break
            keys.update(self._ready.get() for _ in range(self._ready.qsize()))
            if outputs := self._take(sorted(keys & self._unfinished.keys())):
                return outputs
        return []

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no further output. An id that is unknown, or has finished, is passed over."""
        names = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        keys = [key for key, request in self._unfinished.items() if request.request_id in names]
        self.engine.supervisor.abort([self._unfinished.pop(key) for key in keys])

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        """A request counts until `step` has returned its last output."""
        return len(self._unfinished)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.engine.pooling_tasks or ("generate",)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Raises RequestError, with the reason, if the adapter does not fit the model."""
        self.engine.add_lora(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        added = self.engine.loras.items()
        names = [name for name, request in added if request.lora_int_id == lora_id]
        for name in names:
            self.engine.remove_lora(name)
        return bool(names)

    def list_loras(self) -> set[int]:
        """The numbers of those that `add_lora` has added."""
        return {request.lora_int_id for request in self.engine.loras.values()}

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Running requests carry on: computing them again would give the same bits."""
        self.engine.reset_prefix_cache()
        return True

    def get_metrics(self) -> list[Metric]:
        return self.engine.metrics.snapshot()

    @property
    def model_executor(self) -> Any:
        return model_executor(self.engine.training)

    @property
    def engine_core(self) -> NoReturn:
        refuse("LLMEngine.engine_core", "To end the model's process, call shutdown()")

    def _take(self, keys: list[int]) -> list[Any]:
        outputs: list[Any] = []
        for at, key in enumerate(keys):
            request = self._unfinished[key]
            try:
                if isinstance(request.error, EngineDeadError | UnavailableError):
                    raise request.error
                output = request.take()
            except SelfrightError:
                for later in keys[at:]:  # so that a failure loses no other request's output
                    self._ready.put(later)
                if outputs:
                    break
                del self._unfinished[key]
                raise
            if output is not None:
                outputs.append(output)
                if output.finished:
                    del self._unfinished[key]
        return outputs


def _streams(request: Request) -> bool:
    """A pooling request counts: its one output comes with its one step."""
    return getattr(request.params, "output_kind", None) is not RequestOutputKind.FINAL_ONLY
