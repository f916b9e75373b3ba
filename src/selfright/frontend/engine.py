"""The engine as its callers see it: prepare requests, run them, and ask how it is.

Importing this module is cheap. The rest of the front end is imported once the worker is on its way.
"""

from __future__ import annotations

import operator
import queue
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from selfright.frontend.downloading import with_local_paths
from selfright.frontend.processes.local import LocalLauncher, worker_environment
from selfright.frontend.requests.adapters import Adapters
from selfright.frontend.supervision.rank_group import RankGroup
from selfright.frontend.supervision.watchdog import RecoveryLimits
from selfright.frontend.training import Training
from selfright.models.registry import ModelRegistry
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import (
    EngineDeadError,
    RequestError,
    SelfrightError,
    UnavailableError,
)
from selfright.protocol.messages import Adapter, Settled
from selfright.sampling_params import RequestOutputKind, SamplingParams
from selfright.system import log
from selfright.system.installation import pin_modules

if TYPE_CHECKING:
    from concurrent.futures import Future

    from selfright.frontend.metrics import Metrics
    from selfright.frontend.processes.interface import Launcher
    from selfright.frontend.requests.pooling_request import CheckedPooling, PoolingPreparer
    from selfright.frontend.requests.preparation import CheckedParams, Preparer
    from selfright.frontend.requests.request import Request, Series
    from selfright.frontend.supervision.replica import Restart
    from selfright.inputs import PromptType
    from selfright.lora.request import LoRARequest
    from selfright.pooling_params import PoolingParams
    from selfright.text.tokenization.tokenizer import Tokenizer

    Params = SamplingParams | PoolingParams | CheckedParams | CheckedPooling

logger = log.get_logger(__name__)

_INT64 = 2**63
_MAX_REPLICAS = 1024
_in_series: ContextVar[bool] = ContextVar("in_series", default=False)


class Engine:
    """Safe to share between threads. Dropping the last reference to it shuts it down."""

    def __init__(
        self,
        config: EngineConfig,
        log_stats: bool = False,
        log_requests: bool = False,
        metrics: Metrics | None = None,
        code: str | None = None,
    ) -> None:
        """Fetches the model if need be, and returns while the workers are still loading it.

        `metrics` carries on the counts of an earlier engine for the same model. `code` is the
        digest that the installed code must have, in a process that may have outlived an upgrade.
        """
        log.configure()
        self.given_config = config  # `config` will have local paths in place of hub names
        limits, replicas = RecoveryLimits.from_environment(), config.data_parallel_size
        if config.distributed_executor_backend == "ray":  # its nodes are checked for the files
            config = with_local_paths(config)
        with ExitStack() as undo:
            launcher, groups = _launcher(config, code), []
            undo.callback(launcher.close)
            for number in range(replicas):
                launching = launcher.launch(number, replicas)
                groups.append(RankGroup(number, launching, limits.freeze_seconds))
                undo.callback(groups[-1].close)
            self.config = ModelRegistry.attach(with_local_paths(config))
            for group in groups:
                group.start(self.config, None)
            pin_modules()

            from selfright.frontend.requests.generation_config import check_options
            from selfright.frontend.supervision.supervisor import Supervisor

            check_options(self.config)
            self.supervisor = Supervisor(launcher, groups, self.config, limits, log_stats, metrics)
            undo.pop_all()
        weakref.finalize(self, self.supervisor.stop)
        self._setup = threading.Lock()
        self._tokenizer: Tokenizer | None = None
        self._preparer: Preparer | PoolingPreparer | None = None
        self._adapters = Adapters(self.config)
        self.training = Training(self.supervisor, self.config)
        self._log_requests = log_requests
        self._priority_noted = False

    def wait_ready(self) -> None:
        """Returns once a real request has run. If the start fails, it raises with the cause."""
        self.preparer()

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None with skip_tokenizer_init. It is loaded at first use, and needs no worker."""
        with self._setup:
            if self._tokenizer is None and not self.config.skip_tokenizer_init:
                from selfright.text.tokenization.tokenizer import Tokenizer

                path = self.config.tokenizer or self.config.model
                self._tokenizer = Tokenizer.load(path, self.config.chat_template)
            return self._tokenizer

    @property
    def settled(self) -> Settled:
        return self.supervisor.started.result().settled

    @property
    def max_model_len(self) -> int:
        return self.settled.max_model_len

    @property
    def pooling_tasks(self) -> tuple[str, ...]:
        return self.supervisor.started.result().pooling_tasks

    @property
    def pooler(self) -> PoolingPreparer | None:
        """What makes a pooling model's requests."""
        return cast("PoolingPreparer", self.preparer()) if self.pooling_tasks else None

    @property
    def model_config(self) -> dict[str, Any]:
        """The checkpoint's config.json, with any overrides."""
        return self.supervisor.started.result().model_config

    @property
    def generates(self) -> bool:
        return not self.pooling_tasks

    @property
    def default_sampling(self) -> dict[str, Any]:
        """The generation config's defaults, by their names in SamplingParams."""
        return dict(self.preparer().defaults)

    @property
    def metrics(self) -> Metrics:
        return self.supervisor.metrics

    @property
    def healthy(self) -> bool:
        """From the end of the start until it stops for good: through a recovery or a drain too."""
        return self._preparer is not None and not self.supervisor.stopped.done()

    @property
    def ready(self) -> bool:
        """Whether new work would start at once: not during a recovery or a drain."""
        return self.healthy and self.supervisor.ready

    @property
    def draining(self) -> bool:
        return self.supervisor.draining

    @property
    def failure(self) -> SelfrightError | None:
        """Why it stopped, unless it was told to."""
        stopped = self.supervisor.stopped
        return stopped.result() if stopped.done() else None

    @property
    def live_requests(self) -> int:
        return self.supervisor.live_requests

    @property
    def worker_pids(self) -> list[list[int]]:
        """Each replica's processes, by rank. It has none between one worker and the next."""
        groups = [replica.group for replica in self.supervisor.replica_set.replicas]
        return [group.pids if group else [] for group in groups]

    @property
    def restarts(self) -> list[Restart]:
        """The latest deaths, oldest first."""
        return list(self.supervisor.replica_set.restarts)

    @property
    def replicas(self) -> int:
        return len(self.supervisor.replica_set.replicas)

    @property
    def is_scaling(self) -> bool:
        return self.supervisor.is_scaling

    @property
    def loras(self) -> dict[str, LoRARequest]:
        """Those that `add_lora` has added, by name."""
        return self._adapters.added()

    def preparer(self) -> Preparer | PoolingPreparer:
        """Waits for the start, and raises its cause if it fails."""
        if self._preparer is None:
            try:
                from selfright.frontend.requests.encoder_prompts import preparer_for
                from selfright.frontend.requests.pooling_request import PoolingPreparer

                tokenizer = self.tokenizer  # while the workers load
                ready = self.supervisor.started.result()
                kind = PoolingPreparer if ready.pooling_tasks else preparer_for(ready)
                with self._setup:
                    self._preparer = self._preparer or kind(self.config, ready, tokenizer)
            except BaseException:
                self.shutdown()
                raise
        return self._preparer

    def encode(
        self, text: str, add_special_tokens: bool = True, truncate: int | None = None
    ) -> list[int]:
        """A prompt's tokens. Text far past the context is refused without being read whole."""
        return self.preparer().encode(text, add_special_tokens, truncate)

    def check(self, params: Params, output_kind: RequestOutputKind | None = None) -> Any:
        """For parameters that many prompts share: pass the result to `prepare` in their place."""
        if isinstance(params, SamplingParams):  # their owner may have changed them, and may again
            params = params.clone()
        return self.preparer().check(params, output_kind)

    def prepare(
        self,
        prompt: PromptType,
        params: Params,
        request_id: str,
        *,
        priority: int = 0,
        add_special_tokens: bool = True,
        output_kind: RequestOutputKind | None = None,
        lora_request: LoRARequest | Adapter | None = None,
    ) -> Request:
        """Checks and tokenizes a request, and starts nothing. Raises RequestError."""
        if not _in_series.get():  # an update would wait for this very thread
            self.training.commit_loaded()
        preparer, arrived_at = self.preparer(), time.monotonic()
        return preparer.prepare(
            prompt,
            self.check(params, output_kind),
            add_special_tokens,
            request_id=request_id,
            adapter=self._adapters.find(lora_request),
            priority=self._priority(priority),
            arrived_at=arrived_at,
        )

    def submit(
        self,
        requests: Sequence[Request],
        queue_limit: int | None = None,
        series: Series | None = None,
    ) -> None:
        """Starts all of the requests, or raises UnavailableError and starts none.

        `queue_limit` is the most sequences that may wait, though an idle engine refuses nothing.
        The requests share the engine as one, and the queue counts no other as larger than that.
        """
        self.supervisor.submit(requests, queue_limit, series)
        for request in requests if self._log_requests else ():
            name, length = request.request_id, len(request.prompt_token_ids)
            logger.info("Request %r: %d prompt tokens, %.1000r", name, length, request.params)

    @contextmanager
    def series(self) -> Iterator[Series]:
        """For a thread that prepares requests in turn, and gives them to `run` with this."""
        from selfright.frontend.requests.request import Series

        self.training.commit_loaded()
        series, outside = Series(), _in_series.set(True)
        try:
            yield series
        finally:
            _in_series.reset(outside)
            self.supervisor.end_series(series)

    def run(
        self, requests: Iterable[Request], series: Series | None = None
    ) -> Generator[Any, None, None]:
        """Yields RequestOutputs or PoolingRequestOutputs as they come. Closing aborts the rest.

        A generation that fails alone ends with the finish_reason "error", its message as the
        stop_reason, and its exception as `request.error`. Any other failure is raised.
        """
        unfinished = dict(enumerate(requests))
        ready: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index, request in unfinished.items():
            request.notify = partial(ready.put, index)
        self.submit(list(unfinished.values()), series=series)
        try:
            while unfinished:
                index = ready.get()
                output = unfinished[index].take() if index in unfinished else None
                if output is None:  # an earlier output already held what was new
                    continue
                if output.finished:
                    error = unfinished.pop(index).error
                    if isinstance(error, EngineDeadError | UnavailableError):
                        raise error
                yield output
        finally:
            if unfinished:
                self.supervisor.abort(list(unfinished.values()))

    def abort(self, request_id: str) -> None:
        """Ends every live request of that id with the finish_reason "abort"."""
        self.supervisor.abort_named([request_id])

    def reset_prefix_cache(self) -> None:
        self.training.commit_loaded()
        self.supervisor.reset_prefix_cache()

    def add_lora(self, lora_request: LoRARequest) -> None:
        """Runs one token with the adapter, so that one that does not fit is refused now."""
        adapter = self._adapters.open(lora_request)
        probe = self.prepare([0], self.preparer().probe, "add_lora", lora_request=adapter)
        list(self.run([probe]))
        if probe.error:
            raise probe.error
        self._adapters.add(lora_request, adapter)

    def remove_lora(self, name: str) -> bool:
        """Requests that are running with it finish. False if there was none of that name."""
        return self._adapters.remove(name)

    def scale(self, replicas: int, drain_seconds: float = 120.0) -> Future[None]:
        """Adds or retires replicas while serving. If a new one cannot start, none is added.

        Streams still on a retiring replica after `drain_seconds` move to another.
        """
        self.wait_ready()
        if type(replicas) is not int or not 1 <= replicas <= _MAX_REPLICAS:
            raise RequestError(
                f"The number of replicas must be from 1 to {_MAX_REPLICAS}; got {replicas!r}.",
                "new_data_parallel_size",
            )
        return self.supervisor.scale(replicas, drain_seconds)

    def drain(self, seconds: float) -> Future[None]:
        """Refuses new work at once. After `seconds`, open requests fail with UnavailableError."""
        self.supervisor.drain(seconds)
        return self.supervisor.drained

    def shutdown(self) -> None:
        """Fails the live requests with UnavailableError, and returns once the worker is gone."""
        self.supervisor.stop()
        self.training.close()

    def _priority(self, priority: Any) -> int:
        if not hasattr(priority, "__index__") or not -_INT64 <= priority < _INT64:
            raise RequestError(
                f"priority must be an integer between {-_INT64} and {_INT64 - 1}.", "priority"
            )
        if priority and self.config.scheduling_policy != "priority" and not self._priority_noted:
            self._priority_noted = True
            logger.info("A request's priority has no effect without --scheduling-policy priority.")
        return operator.index(priority)


def _launcher(config: EngineConfig, code: str | None) -> Launcher:
    if config.distributed_executor_backend == "ray":
        from selfright.frontend.processes.ray_launcher import RayLauncher

        return RayLauncher(config, worker_environment())
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    return LocalLauncher(ranks, worker_environment(), code)
