"""The engine as its callers see it: prepare requests, run them, and ask how it is.

Importing this module is cheap. The rest of the front end is imported once the worker is on its way.
"""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from selfright import log
from selfright.config import EngineConfig
from selfright.errors import EngineDeadError, SelfrightError, UnavailableError
from selfright.frontend.launcher import WorkerProcess, worker_environment
from selfright.frontend.watchdog import Patience
from selfright.messages import Settled, Start
from selfright.models.registry import ModelRegistry

if TYPE_CHECKING:
    from selfright.frontend.metrics import Metrics
    from selfright.frontend.preparation import CheckedParams, Preparer
    from selfright.frontend.request import Request
    from selfright.inputs import PromptType
    from selfright.outputs import RequestOutput
    from selfright.sampling_params import RequestOutputKind, SamplingParams
    from selfright.text.tokenizer import Tokenizer


class Engine:
    """Safe to share between threads. Dropping the last reference to it shuts it down."""

    def __init__(self, config: EngineConfig, log_stats: bool = False) -> None:
        """Fetches the model if need be, and returns while the worker is still loading it."""
        log.configure()
        patience = Patience.from_environment()
        try:
            worker = WorkerProcess(worker_environment())
        except OSError as error:
            raise EngineDeadError(
                f"The worker process could not be started: {error}.\n"
                "Check the limits on memory, processes and open files."
            ) from error
        try:
            self.config = ModelRegistry.attach(_with_local_paths(config))
            worker.send(Start(self.config))

            from selfright.frontend.generation_config import check_options
            from selfright.frontend.supervisor import Supervisor

            check_options(self.config)
            self.supervisor = Supervisor(worker, self.config, patience, log_stats)
        except BaseException:
            worker.close()
            raise
        weakref.finalize(self, self.supervisor.stop)
        self._setup = threading.Lock()
        self._tokenizer: Tokenizer | None = None
        self._preparer: Preparer | None = None

    def wait_ready(self) -> None:
        """Returns once a real request has run. If the start fails, it raises with the cause."""
        self._ready_preparer()

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None with skip_tokenizer_init. It is loaded at first use, and needs no worker."""
        with self._setup:
            if self._tokenizer is None and not self.config.skip_tokenizer_init:
                from selfright.text.tokenizer import Tokenizer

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
    def default_sampling(self) -> dict[str, Any]:
        """The generation config's defaults, by their names in SamplingParams."""
        return dict(self._ready_preparer().generation.defaults)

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
    def failure(self) -> SelfrightError | None:
        """Why it stopped, unless it was told to."""
        stopped = self.supervisor.stopped
        return stopped.result() if stopped.done() else None

    @property
    def live_requests(self) -> int:
        return self.supervisor.live_requests

    @property
    def worker_pid(self) -> int | None:
        """None between one worker and the next."""
        return self.supervisor.worker_pid

    def encode(
        self, text: str, add_special_tokens: bool = True, truncate: int | None = None
    ) -> list[int]:
        """A prompt's tokens. Text far past the context is refused without being read whole."""
        return self._ready_preparer().encode(text, add_special_tokens, truncate)

    def check(
        self, params: SamplingParams, output_kind: RequestOutputKind | None = None
    ) -> CheckedParams:
        """For parameters that many prompts share: pass the result to `prepare` in their place."""
        return self._ready_preparer().check(params, output_kind)

    def prepare(
        self,
        prompt: PromptType,
        params: SamplingParams | CheckedParams,
        request_id: str,
        *,
        priority: int = 0,
        add_special_tokens: bool = True,
        output_kind: RequestOutputKind | None = None,
    ) -> Request:
        """Checks and tokenizes a request, and starts nothing. Raises RequestError."""
        return self._ready_preparer().prepare(
            prompt, params, request_id, priority, add_special_tokens, output_kind
        )

    def run(self, requests: Iterable[Request]) -> Iterator[RequestOutput]:
        """Yields outputs as they come. Closing the iterator aborts whatever is unfinished.

        A request that fails alone ends with the finish_reason "error", its message as the
        stop_reason, and its exception as `request.error`. Only the engine's own end raises.
        """
        unfinished = dict(enumerate(requests))
        news: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index, request in unfinished.items():
            request.notify = partial(news.put, index)
        self.supervisor.submit(list(unfinished.values()))
        try:
            while unfinished:
                index = news.get()
                output = unfinished[index].take() if index in unfinished else None
                if output is None:  # an earlier output already held this news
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
        self.supervisor.abort_named(request_id)

    def reset_prefix_cache(self) -> None:
        self.supervisor.reset_prefix_cache()

    def shutdown(self) -> None:
        """Fails the live requests with UnavailableError, and returns once the worker is gone."""
        self.supervisor.stop()

    def _ready_preparer(self) -> Preparer:
        if self._preparer is None:
            try:
                from selfright.frontend.preparation import Preparer

                tokenizer = self.tokenizer  # while the worker loads
                ready = self.supervisor.started.result()
                with self._setup:
                    self._preparer = self._preparer or Preparer(self.config, ready, tokenizer)
            except BaseException:
                self.shutdown()
                raise
        return self._preparer


def _with_local_paths(config: EngineConfig) -> EngineConfig:
    from selfright.weights.hub import resolve

    def local(name: str, revision: str | None, weights: bool = True) -> str:
        return str(resolve(name, revision, config.download_dir, weights, config.load_format))

    model, tokenizer = local(config.model, config.revision), None
    if config.tokenizer not in (None, config.model) and not config.skip_tokenizer_init:
        tokenizer = local(str(config.tokenizer), None, weights=False)
    speculative = config.speculative
    if speculative and speculative.model:
        speculative = replace(speculative, model=local(speculative.model, None))
    return replace(
        config,
        model=model,
        tokenizer=tokenizer,
        speculative=speculative,
        served_model_names=config.served_model_names or (config.model,),
    )
