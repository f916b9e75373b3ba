"""Runs the server from its first connection to its last, and ends it for the right reason."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from ssl import SSLContext
from typing import TYPE_CHECKING, Any

import uvicorn
import uvloop

from selfright.protocol.errors import ConfigError
from selfright.server.app import build_app
from selfright.server.batches.runner import Runner
from selfright.server.batches.store import Store
from selfright.server.http.acceptor import Acceptor
from selfright.server.http.connection import Connection
from selfright.server.http.listener import Listener
from selfright.server.http.record import access_log, add_reason
from selfright.server.models.interface import Models
from selfright.server.options import ServerOptions
from selfright.server.page.routes import STATUS_PATH
from selfright.server.reload.first_process import FirstProcess
from selfright.server.reload.handover import Successor
from selfright.system.exiting import exit_within
from selfright.system.log import get_logger

if TYPE_CHECKING:
    from selfright.server.traces import Tracer

logger = get_logger(__name__)

_ERROR_EVENT_SECONDS = 2  # for error events to reach their clients, once the engine has stopped
_EXIT_SECONDS = 3.5  # for that, and for all else that follows the drain
_SWITCH_SECONDS = 0.001  # how long a busy thread may keep the event loop out of the interpreter


def serve(
    make_models: Callable[[], Models],
    options: ServerOptions,
    role: FirstProcess | Successor,
    tls: SSLContext | None,
) -> Exception | None:
    """Returns after a signal or a reload, or with why the server could not start or gave up."""

    async def run(store: Store | None, tracer: Tracer | None) -> Exception | None:
        with contextlib.closing(make_models()) as models:
            server = _Server(models, role, tls, store, tracer)
            await server.serve([])  # its Acceptor brings the connections
        return server.failure

    try:
        with contextlib.ExitStack() as ending:
            if store := Store(options.batch_dir) if options.batch_dir else None:
                ending.callback(store.release_jobs)  # once the threads that write to it have ended
            if tracer := _tracer(options.otlp_traces_endpoint):
                ending.callback(tracer.close)
            _log_who_can_connect(options, role.listener)
            sys.setswitchinterval(_SWITCH_SECONDS)
            _route_uvicorn_logs(options.uvicorn_log_level)
            return uvloop.run(run(store, tracer))
    except Exception as error:
        return error


def _tracer(endpoint: str | None) -> Tracer | None:
    if not endpoint:
        return None
    try:
        from selfright.server.traces import Tracer

        return Tracer(endpoint)
    except ImportError as error:
        raise ConfigError(
            f"--otlp-traces-endpoint needs the otel extra, and {error.name} is missing. In "
            "Selfright's folder, run: pip install '.[otel]'"
        ) from None


def _log_who_can_connect(options: ServerOptions, listener: Listener) -> None:
    if options.api_key:
        return
    if listener.on_loopback:
        logger.info(
            "Only this machine can connect. To serve others, set VLLM_API_KEY, or go without a "
            "key with --host 0.0.0.0."
        )
    else:
        logger.info("Whoever can reach this port can use the server. VLLM_API_KEY gives it a key.")


def _route_uvicorn_logs(level_name: str) -> None:
    level = uvicorn.config.LOG_LEVELS[level_name]
    ours = get_logger("selfright")
    logging.getLogger("uvicorn").handlers = ours.handlers
    access_log.setLevel(max(level, ours.getEffectiveLevel()))
    access_log.addFilter(_is_not_the_page_polling)
    access_log.addFilter(add_reason)
    # At info, uvicorn only narrates its own start and end, which we report ourselves.
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING if level == logging.INFO else level)


def _is_not_the_page_polling(record: logging.LogRecord) -> bool:
    return not record.getMessage().endswith(f'{STATUS_PATH} HTTP/1.1" 200')


class _Server(uvicorn.Server):
    def __init__(
        self,
        models: Models,
        role: FirstProcess | Successor,
        tls: SSLContext | None,
        store: Store | None,
        tracer: Tracer | None,
    ) -> None:
        options, listener = models.options, role.listener
        self._batches = Runner(models, store) if store else None
        config = uvicorn.Config(
            build_app(models, listener.on_loopback, self._batches, tracer),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=not options.disable_uvicorn_access_log,
            timeout_graceful_shutdown=_ERROR_EVENT_SECONDS,
        )
        super().__init__(config)
        self.failure: Exception | None = None
        self._models = models
        self._url = listener.url(tls is not None)
        self._acceptor = Acceptor(listener, tls, self._new_connection, self._count_ranks)
        self._role = role
        self._signalled = False
        self._replaced = asyncio.Event()
        self._stop = asyncio.Event()
        self._stop_now = asyncio.Event()

    def _new_connection(self) -> Connection:
        return Connection(
            self._models.options, config=self.config, server_state=self.server_state, app_state={}
        )

    def _count_ranks(self) -> int:
        return sum(
            each.config.tensor_parallel_size * each.config.pipeline_parallel_size * each.replicas
            for each in self._models.engines
        )

    def _local_workers(self) -> list[int]:
        local = [e for e in self._models.engines if e.config.distributed_executor_backend != "ray"]
        return [pid for engine in local for ranks in engine.worker_pids for pid in ranks]

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Not the loop's own handlers, which would never run if the loop were stuck.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, functools.partial(self._on_signal, asyncio.get_running_loop()))
        yield

    def _on_signal(self, loop: asyncio.AbstractEventLoop, number: int, frame: object) -> None:
        at_once, self._signalled = number == signal.SIGINT or self._signalled, True
        self._role.note_stop(number)
        exit_within(_EXIT_SECONDS + (0 if at_once else self._models.options.shutdown_timeout))
        with contextlib.suppress(RuntimeError):  # the loop has ended
            if at_once:
                loop.call_soon_threadsafe(self._stop_now.set)
            loop.call_soon_threadsafe(self._stop.set)

    async def main_loop(self) -> None:
        with contextlib.closing(self._acceptor):
            if self._role.accepts_while_loading:
                self._acceptor.start()
            await self._serve_until_stopped()

    async def _serve_until_stopped(self) -> None:
        """Sleeps until there is a reason to stop. uvicorn's own loop wakes ten times a second."""
        engine_ends = asyncio.create_task(self._run_engine())
        retires = asyncio.create_task(self._retire_once_replaced())
        await _first(engine_ends, retires, asyncio.create_task(self._stop.wait()))
        if self._batches is not None:
            self._batches.stop()
        models, seconds = self._models, self._models.options.shutdown_timeout
        if not models.started:
            models.abandon_start()
            return
        if models.healthy and not self._stop_now.is_set():
            logger.info("Stopping: new work is refused, and open requests have %g s.", seconds)
            draining = asyncio.create_task(models.drain(seconds))
            await _first(draining, asyncio.create_task(self._stop_now.wait()))
        await models.drain(0)
        self.failure = models.failure

    async def _retire_once_replaced(self) -> None:
        await self._replaced.wait()
        options, models = self._models.options, self._models.all
        configured = {each.lora_name for model in models for each in model.options.lora_modules}
        if added := sorted({name for model in models for name in model.adapters} - configured):
            logger.warning("Load these adapters again, if the new server lacks them: %s.", added)
        if any(engine.training.has_new_weights for engine in self._models.engines):
            logger.warning("The new server has the model's own weights: send the update again.")
        # Each client is told with its next reply, and then connects to the new server.
        self.server_state.default_headers.append((b"connection", b"close"))
        try:
            await asyncio.wait_for(self._acceptor.retire(), options.reload_timeout)
        except asyncio.TimeoutError:
            logger.warning("The old server's requests outlasted --reload-timeout, and are ended.")
        self._stop_now.set()

    def _note_replaced(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(self._replaced.set)

    async def _run_engine(self) -> None:
        try:
            await self._models.start()
            gc.freeze()  # what exists now stays, so no collection need walk it again
            names = ", ".join(
                n for each in self._models.all for n in each.config.served_model_names
            )
            logger.info("Application startup complete. Serving %s at %s", names, self._url)
            if not self._role.accepts_while_loading:
                self._acceptor.start()
            retire = functools.partial(self._note_replaced, asyncio.get_running_loop())
            self._role.note_ready(retire, self._local_workers())
            if self._batches is not None:
                self._batches.start()
            await self._models.wait_stopped()
        except Exception as error:
            self.failure = error


async def _first(*tasks: asyncio.Future[Any]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
