"""One worker at a time, behind a journal: started, fed, watched, and replaced when it dies."""

from __future__ import annotations

import select
import time
from collections.abc import Callable

from selfright import host
from selfright.config import EngineConfig
from selfright.errors import EngineDeadError, RequestFailedError
from selfright.frontend.deaths import Death, examine_exit, examine_freeze
from selfright.frontend.journal import Journal
from selfright.frontend.launcher import WorkerProcess
from selfright.frontend.metrics import Metrics
from selfright.frontend.watchdog import Patience, Watchdog
from selfright.log import get_logger
from selfright.messages import (
    Failed,
    Loading,
    Ready,
    ResetPrefixCache,
    Settled,
    Start,
    Stats,
    Step,
)

logger = get_logger(__name__)

_LOADING_LOG_SECONDS = 3.0
# A worker that has served this long ends a run of deaths, even if nobody asked it for a token.
_SOUND_SECONDS = 60.0


class Replica:
    """Driven by the supervisor's thread. A method that raises has given up for good."""

    def __init__(
        self,
        worker: WorkerProcess,
        config: EngineConfig,
        patience: Patience,
        journal: Journal,
        metrics: Metrics,
        on_first_ready: Callable[[Ready], None],
    ) -> None:
        """`worker` has been sent its Start."""
        self.stats = Stats()
        self._worker: WorkerProcess | None = worker
        self._environment = worker.environment
        self._config = config
        self._patience = patience
        self._journal = journal
        self._metrics = metrics
        self._on_first_ready = on_first_ready
        self._watchdog = Watchdog(patience.freeze_seconds)
        self._settled: Settled | None = None
        self._ready_at: float | None = None
        self._died_at = self._restart_at = 0.0
        self._loading_logged_at: float | None = None
        self._first_death: Death | None = None
        self._deaths = 0  # in a row

    @property
    def ready(self) -> bool:
        return self._ready_at is not None

    @property
    def worker_pid(self) -> int | None:
        worker = self._worker
        return worker.pid if worker else None

    def watch(self, poller: select.poll, now: float) -> float | None:
        """Registers what to wait for, and returns when to be called in any case."""
        worker = self._worker
        if worker is None:
            return self._restart_at
        poller.register(worker.socket, select.POLLIN | select.POLLOUT * worker.has_unsent)
        if worker.output_open:
            poller.register(worker.output, select.POLLIN)
        return now + self._watchdog.interval if self._expects_progress(worker) else None

    def listen(self, events: dict[int, int], now: float) -> None:
        worker = self._worker
        if worker is None:
            return
        if worker.output.fileno() in events:
            worker.read_output()
        if worker.socket.fileno() not in events:
            return
        messages = worker.receive()
        if messages is None:
            self._bury(examine_exit(worker, None))
        for message in messages or ():
            if isinstance(message, Step):
                self._on_step(message, now)
            elif isinstance(message, Loading):
                self._on_loading(message, now)
            elif isinstance(message, Ready):
                self._on_ready(worker, message, now)
            elif isinstance(message, Failed):
                self._bury(examine_exit(worker, message.fault))
                return

    def tend(self, now: float) -> None:
        """Starts a worker if one is due, gives it the journal's orders, and checks its progress."""
        if self._worker is None and now >= self._restart_at:
            self._restart()
        worker = self._worker
        if worker is None:
            return
        worker.flush()
        worker.forget_old_oom_kills(now)
        if self.ready:
            for order in self._journal.orders():
                worker.send(order)
        if not self._expects_progress(worker):
            self._watchdog.rest()
            return
        watchdog = self._watchdog
        watchdog.look(now, worker.progress.counter)
        if watchdog.overdue and (
            worker.is_stopped or not watchdog.excused(worker.progress.allowance)
        ):
            self._bury(examine_freeze(worker, watchdog.still_seconds))

    def reset_prefix_cache(self) -> None:
        if self._worker and self.ready:  # a new worker's cache is empty anyway
            self._worker.send(ResetPrefixCache())

    def close(self) -> None:
        worker, self._worker, self._ready_at = self._worker, None, None
        self.stats = Stats()
        if worker:
            worker.close()

    def _expects_progress(self, worker: WorkerProcess) -> bool:
        # Sequences that we have aborted count until the worker says that it has let them go.
        holds_work = self.stats.running or self.stats.waiting
        return bool(not self.ready or len(self._journal) or holds_work or worker.has_unsent)

    def _on_step(self, step: Step, now: float) -> None:
        self.stats = step.stats
        self._metrics.count_step(step.stats)
        for update in step.updates:
            if self._journal.apply(update, now - step.stats.step_seconds, now):
                self._deaths = 0

    def _on_loading(self, loading: Loading, now: float) -> None:
        self._loading_logged_at = self._loading_logged_at or now
        if now - self._loading_logged_at >= _LOADING_LOG_SECONDS:
            self._loading_logged_at = now
            done, total = map(host.format_bytes, (loading.done_bytes, loading.total_bytes))
            logger.info("Loading weights: %s of %s.", done, total)

    def _on_ready(self, worker: WorkerProcess, ready: Ready, now: float) -> None:
        self._ready_at = now
        if self._settled is None:
            self._settled = ready.settled
            self._metrics.describe_cache(self._config, ready.settled)
            for note in ready.notes:
                logger.info("%s", note)
            logger.info("Worker %d is ready after %.1f s.", worker.pid, now - worker.started_at)
            self._on_first_ready(ready)
            return
        resumed = self._journal.resume()
        if resumed.sequences:
            worker.send(resumed)
        logger.info(
            "Worker %d has taken over after %.1f s. Requests carried on: %d.",
            worker.pid,
            now - self._died_at,
            self._journal.request_count,
        )

    def _restart(self) -> None:
        self._metrics.restarts.inc()
        self._watchdog.rest()
        self._loading_logged_at = None
        try:
            self._worker = WorkerProcess(self._environment)
        except OSError as error:
            advice = "Check the limits on memory, processes and open files."
            self._bury(Death(f"A new worker could not be started: {error}.", advice, [], None, []))
        else:
            self._worker.send(Start(self._config, self._settled))

    def _bury(self, death: Death) -> None:
        now, ready_at = time.monotonic(), self._ready_at
        self.close()
        if self._settled is None:
            raise death.as_failed_start()
        if ready_at is not None:
            self._died_at = now
            if now - ready_at >= _SOUND_SECONDS:
                self._deaths = 0
        if not self._deaths or self._first_death is None:
            self._first_death = death
        self._deaths += 1
        logger.error("A worker was lost.\n%s", death.report)
        if ready_at is not None:  # before that, what it runs is its own warm-up
            self._judge(death, now)
        if self._deaths > self._patience.max_restarts:
            raise self._give_up(self._first_death, death)
        delay = self._patience.backoff(self._deaths)
        self._restart_at = now + delay
        logger.info("Starting a new worker%s.", f" in {delay:g} s" if delay else "")

    def _give_up(self, first: Death, last: Death) -> EngineDeadError:
        lines = [
            f"The engine has stopped: {self._deaths} worker(s) in a row died without delivering a "
            f"token, and SELFRIGHT_MAX_RESTARTS is {self._patience.max_restarts}.",
            *([] if last is first else [f"The last death: {last.summary}"]),
            f"The first cause: {first.summary}",
            first.advice,
        ]
        return EngineDeadError(first.evidence + "\n".join(lines))

    def _judge(self, death: Death, now: float) -> None:
        culprit = self._journal.suspect(death.suspects)
        if culprit is None:
            return
        verdict = "crashed the worker twice while running alone, so it was not run again"
        logger.error("Request %r %s.", culprit.request_id, verdict)
        self._metrics.blamed.inc()
        self._journal.end(
            culprit, RequestFailedError(f"This request {verdict}. {death.summary}"), now
        )
        # These deaths are explained. Counting them would let bad requests stop the engine.
        self._deaths = 0
