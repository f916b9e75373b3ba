"""Decides which batches run: each key's oldest, and any that must be ended early."""

from __future__ import annotations

import asyncio
import sqlite3
import time
from contextlib import suppress

from selfright.server.batches.objects import BatchError
from selfright.server.batches.run import BatchRun, EarlyEnd
from selfright.server.batches.store import Job, Store
from selfright.server.http.fields import note_once
from selfright.server.models.interface import Models
from selfright.system.log import get_logger

logger = get_logger(__name__)

_POLL_SECONDS = 1.0  # another server that shares the folder cannot wake this one
_RETRY_SECONDS = 10.0
_SWEEP_SECONDS = 600.0
_MOST_LINES_AT_ONCE = 128  # for each replica
_MOST_UPLOADS_AT_ONCE = 8
_CANCELLED = EarlyEnd(
    "cancelled", BatchError("batch_cancelled", "The batch was cancelled before this request ended.")
)
_EXPIRED = EarlyEnd(
    "expired", BatchError("batch_expired", "The completion window ended before this request did.")
)


class Runner:
    def __init__(self, models: Models, store: Store) -> None:
        self.store = store
        self.upload_places = asyncio.Semaphore(_MOST_UPLOADS_AT_ONCE)
        self._models = models
        self._reviewing: asyncio.Task[None] | None = None
        self._runs: dict[str, tuple[BatchRun, asyncio.Task[None]]] = {}
        self._changed = asyncio.Event()
        self._sweep_at = 0.0
        configs = [model.config for model in models.all]
        lines = max(
            min(c.max_num_seqs, _MOST_LINES_AT_ONCE) * c.data_parallel_size for c in configs
        )
        self._places = asyncio.Semaphore(lines)

    def start(self) -> None:
        self._reviewing = asyncio.create_task(self._keep_reviewing())

    def stop(self) -> None:
        """Abandons the lines that are running. The next server runs them again."""
        for task in filter(None, [self._reviewing, *(task for _, task in self._runs.values())]):
            task.cancel()

    def wake(self) -> None:
        self._changed.set()

    async def _keep_reviewing(self) -> None:
        while True:
            self._changed.clear()
            try:
                if self.store.claim_jobs():
                    await self._review()
            except Exception as error:
                await self._wait_after(error, "The batches")
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    async def _review(self) -> None:
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            await asyncio.to_thread(self.store.sweep)
        # Before the jobs are read: one that ends meanwhile must not be started again.
        self._runs = {name: run for name, run in self._runs.items() if not run[1].done()}
        busy_owners: set[str] = set()
        for job in await asyncio.to_thread(self.store.jobs):
            if job.batch.status == "cancelling":
                self._run_of(job).end_early(_CANCELLED)
            elif time.time() >= job.batch.expires_at:
                self._run_of(job).end_early(_EXPIRED)
            elif job.batch.model not in self._models.names:
                note_once(f"{job.batch.id} waits for a server of its model, {job.batch.model}.")
            elif job.owner not in busy_owners:
                busy_owners.add(job.owner)
                await self._run_within_quota(job)

    async def _run_within_quota(self, job: Job) -> None:
        limit = self._models.options.batch_max_stored_bytes
        is_full = await asyncio.to_thread(self.store.bytes_used, job.owner) > limit
        run = self._run_of(job)
        if is_full:
            message = (
                f"Files and results take more than {limit} bytes (--batch-max-stored-bytes). "
                "Delete files, and send the unanswered requests again."
            )
            run.end_early(EarlyEnd("failed", BatchError("storage_full", message)))

    def _run_of(self, job: Job) -> BatchRun:
        if job.batch.id not in self._runs:
            run = BatchRun(self._models, self.store, job, self._places)
            task = asyncio.create_task(self._see_through(run, job.batch.id))
            task.add_done_callback(lambda _: self.wake())
            self._runs[job.batch.id] = run, task
        return self._runs[job.batch.id][0]

    async def _see_through(self, run: BatchRun, batch_id: str) -> None:
        try:
            await run.to_end()
        except Exception as error:
            await self._wait_after(error, batch_id)

    async def _wait_after(self, error: Exception, what: str) -> None:
        logger.error(
            "%s in %s cannot go on, and will be tried again in %g s: %s",
            *(what, self.store.folder, _RETRY_SECONDS, error),
            exc_info=None if isinstance(error, OSError | sqlite3.Error) else error,
        )
        await asyncio.sleep(_RETRY_SECONDS)
