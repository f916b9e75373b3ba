"""The processes that hold one copy of the model. They start together, and end if one of them does.

Usually that is one worker. With several ranks, the leader schedules and reports for them all.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from selfright.frontend.processes.interface import ExitReport, Rank
from selfright.frontend.supervision import deaths
from selfright.frontend.supervision.deaths import Death
from selfright.frontend.supervision.watchdog import Watchdog
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import RankLostError
from selfright.protocol.messages import (
    Failed,
    Fault,
    FromWorker,
    LeaderAddress,
    Placement,
    Settled,
    Start,
    ToWorker,
)

_EXIT_SECONDS = 2.0  # from a rank's disconnecting, or reporting a failure, to its exit
_LAUNCH_POLL_SECONDS = 0.05


class GroupLostError(Exception):
    def __init__(self, death: Death) -> None:
        self.death = death


class RankGroup:
    def __init__(self, replica: int, launching: Future[list[Rank]], freeze_seconds: float) -> None:
        self.started_at = time.monotonic()
        self.replica = replica
        self._launching = launching
        self._freeze_seconds = freeze_seconds
        self._ranks: list[Rank] = []  # once they have been launched and sent their Start
        self._watchdogs: list[Watchdog] = []
        self._check_at: float | None = None

    def start(self, config: EngineConfig, settled: Settled | None, resets: int = 0) -> None:
        self.settled = settled
        self.resets = resets  # of the prefix cache, that it has been told of
        self.knows_digest = False
        self._config = config
        if self._launching.done() and not self._launching.exception():
            self._send_start()

    @property
    def pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks]

    @property
    def leader(self) -> Rank:
        return self._ranks[-self._config.tensor_parallel_size]

    def watch(self, poller: select.poll, now: float) -> float | None:
        """Registers what to wait for, and returns when `check` is due in any case."""
        for rank in self._ranks:
            rank.watch(poller)
        return self._check_at if self._ranks else now + _LAUNCH_POLL_SECONDS

    def send(self, message: ToWorker) -> None:
        self.leader.send(message)

    def receive(self, events: Mapping[int, int]) -> Iterator[FromWorker]:
        """The leader's messages. After them it raises GroupLostError, if a rank has ended."""
        ended: list[tuple[Rank, Fault | None]] = []
        for rank in self._ranks:
            messages = rank.receive(events)
            if messages is None:
                ended.append((rank, None))
            for message in messages or ():
                if isinstance(message, Failed):
                    ended.append((rank, message.fault))
                elif isinstance(message, LeaderAddress):
                    self._send_to_followers(message)
                else:
                    yield message
        if ended:
            # A rank that only missed its peer is not the cause, if the peer's end is known.
            rank, fault = min(ended, key=lambda end: _missed_a_peer(end[1]))
            exit_report = self._collect_exit(rank, _EXIT_SECONDS)
            raise GroupLostError(deaths.exited(self._describe(rank), exit_report, fault))

    def check(self, now: float, has_work: bool) -> None:
        """Raises GroupLostError if the launch has failed, or a rank has frozen."""
        if not self._ranks:
            if not self._launching.done():
                return
            if error := self._launching.exception():
                raise GroupLostError(deaths.not_launched(self._name(None), error))
            self._send_start()
        if not (has_work or self.leader.has_unsent):
            self._check_at = None
            for watchdog in self._watchdogs:
                watchdog.reset()
        elif self._check_at is None or now >= self._check_at:
            self._check_at = now + self._watchdogs[0].interval
            self._check_progress(now)

    def close(self) -> None:
        self._launching.add_done_callback(_close_ranks)

    def _send_start(self) -> None:
        self._ranks = self._launching.result()
        self._watchdogs = [Watchdog(self._freeze_seconds) for _ in self._ranks]
        self._check_at = time.monotonic()
        secret = os.urandom(16).hex()
        for number, rank in enumerate(self._ranks):
            placement = Placement(rank=number, secret=secret, **rank.location._asdict())
            rank.send(Start(self._config, self.settled, placement, self.resets))

    def _send_to_followers(self, message: ToWorker) -> None:
        for rank in self._ranks:
            if rank is not self.leader:
                rank.send(message)

    def _check_progress(self, now: float) -> None:
        """A rank that waits for a peer keeps its heartbeat going, so only the peer stands still."""
        frozen = []
        for rank, watchdog in zip(self._ranks, self._watchdogs, strict=True):
            snapshot = rank.read_progress()
            watchdog.observe(now, snapshot.counter + snapshot.heartbeat)
            if watchdog.timed_out and (
                snapshot.stopped or not watchdog.within_allowance(snapshot.allowance)
            ):
                frozen.append((snapshot.stopped, watchdog.still_seconds, rank))
        if frozen:
            stopped, seconds, rank = max(frozen, key=lambda found: found[:2])
            exit_report = self._collect_exit(rank, 0)
            raise GroupLostError(deaths.froze(self._describe(rank), exit_report, stopped, seconds))

    def _collect_exit(self, rank: Rank, grace: float) -> ExitReport:
        """Only the leader knows which sequences were in the step."""
        exit_report = rank.end(grace)
        if rank is self.leader or exit_report.lost:
            return exit_report
        return exit_report._replace(running=self.leader.end(0).running)

    def _name(self, rank: Rank | None) -> str:
        name = "The worker"
        if self._config.tensor_parallel_size * self._config.pipeline_parallel_size > 1:
            name = f"Rank {self._ranks.index(rank)}" if rank else "The ranks"
        several = self.replica or self._config.data_parallel_size > 1
        return f"{name} of replica {self.replica}" if several else name

    def _describe(self, rank: Rank) -> str:
        node = f" on {rank.location.address}" if rank.location.address else ""
        age = time.monotonic() - self.started_at
        return f"{self._name(rank)} (pid {rank.pid}{node}, {age:.1f} s old)"


def _missed_a_peer(fault: Fault | None) -> bool:
    return fault is not None and fault.type == RankLostError.__name__


def _close_ranks(launched: Future[list[Rank]]) -> None:
    if not launched.exception():
        for rank in launched.result():
            rank.close()
