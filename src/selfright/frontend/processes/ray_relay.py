"""A rank on another node: the host that runs its worker there, and its proxy here.

Ray only places the host. Messages go over one direct connection, so a step costs no Ray call, and
a lost node shows as a closed socket long before Ray gives up on it.
"""

from __future__ import annotations

import hmac
import logging
import secrets
import select
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from selfright.frontend.processes.interface import ExitReport, Location, ProgressSnapshot, Rank
from selfright.frontend.processes.local import WorkerProcess, worker_environment
from selfright.frontend.processes.ray_wire import (
    Disconnected,
    End,
    Ended,
    Endpoint,
    Output,
    ProgressUpdate,
    Started,
)
from selfright.protocol.framing import FramedSocket
from selfright.protocol.messages import FromWorker, ToWorker
from selfright.system.log import get_logger
from selfright.weights.files.copies import sampled_digest

logger = get_logger(__name__)

_PROGRESS_SECONDS = 0.2
_CONNECT_SECONDS = 60.0
_SILENT_NODE_SECONDS = 10
_SECRET_SECONDS = 5.0  # the longest that an unauthenticated caller can delay a host
_END_SECONDS = 6.0  # beyond the grace; a host waits five for a killed worker


class RankHost:
    """The body of a Ray actor. It serves one worker to one front end."""

    def __init__(self, address: Callable[[], str], gpus: Callable[[], Sequence[object]]) -> None:
        self._address, self._gpus = address(), gpus()
        self._secret = secrets.token_bytes(32)
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family)

    def describe(self, paths: list[str]) -> tuple[str, int, bytes, dict[str, str | None]]:
        """Its address, port and secret, and the digest of its node's copy of each path."""
        copies = {path: sampled_digest(path) for path in paths}
        return self._address, self._listener.getsockname()[1], self._secret, copies

    def serve(self, location: Location, settings: dict[str, str]) -> None:
        with self._listener, self._accept() as channel:
            front = FramedSocket[ToWorker | End](_with_keepalive(channel), ToWorker | End)
            worker_log = logging.getLogger(WorkerProcess.__module__)
            worker_log.setLevel(logging.INFO)
            worker_log.addHandler(_Forwarder(front))
            environment = worker_environment() | settings
            environment.pop("OMP_NUM_THREADS", None)  # Ray's, not the user's
            # Whatever the front end sees, and even if Ray was told not to set it.
            if location.own_gpu:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, self._gpus))
            with closing(WorkerProcess(environment, location)) as worker:
                front.send(Started(worker.pid))
                _relay(worker, front)

    def _accept(self) -> socket.socket:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while True:
            self._listener.settimeout(max(deadline - time.monotonic(), 0))
            channel, _ = self._listener.accept()
            channel.settimeout(_SECRET_SECONDS)
            with suppress(OSError):
                if hmac.compare_digest(channel.recv(len(self._secret)), self._secret):
                    self._listener.close()
                    return channel
            channel.close()


class _Forwarder(logging.Handler):
    def __init__(self, front: FramedSocket[ToWorker | End]) -> None:
        super().__init__()
        self._front = front

    def emit(self, record: logging.LogRecord) -> None:
        self._front.send(Output(record.getMessage()))


def _relay(worker: Rank, front: FramedSocket[ToWorker | End]) -> None:
    """Until the front end disconnects."""
    connected, last, next_update = True, ProgressSnapshot(), 0.0
    while front.open:
        poller = select.poll()
        front.watch(poller)
        if connected:
            worker.watch(poller)
        events = dict(poller.poll(1000 * _PROGRESS_SECONDS))
        if connected:
            messages = worker.receive(events)
            connected = messages is not None
            for message in [Disconnected()] if messages is None else messages:
                front.send(message)
        for command in front.receive():
            if isinstance(command, End):
                connected = False
                front.send(Ended(worker.end(command.grace)))
            else:
                worker.send(command)
        is_due = connected and time.monotonic() >= next_update
        if is_due and (snapshot := worker.read_progress()) != last:
            last, next_update = snapshot, time.monotonic() + _PROGRESS_SECONDS
            front.send(ProgressUpdate(snapshot))


class RemoteRank:
    """A `Rank` whose worker a RankHost runs. Making one raises OSError if the host is gone."""

    def __init__(self, endpoint: Endpoint, on_close: Callable[[], None]) -> None:
        self.location = endpoint.location
        self.pid = 0
        self._node, self._on_close = endpoint.address, on_close
        self._messages: list[FromWorker] = []
        self._snapshot = ProgressSnapshot()
        self._disconnected = False
        self._exit_report: ExitReport | None = None
        channel = socket.create_connection((endpoint.address, endpoint.port), _CONNECT_SECONDS)
        with suppress(OSError):
            channel.sendall(endpoint.secret)
        kinds = FromWorker | Started | ProgressUpdate | Output | Disconnected | Ended
        self._host = FramedSocket[Any](_with_keepalive(channel), kinds)
        if not self._wait(lambda: self.pid > 0, _CONNECT_SECONDS):
            channel.close()
            raise ConnectionError(f"the Ray actor on {endpoint.address} started no worker")

    @property
    def has_unsent(self) -> bool:
        return self._host.has_unsent

    def watch(self, poller: select.poll) -> None:
        self._host.watch(poller)
        if self._disconnected or self._messages:  # already read, so wake at once
            poller.register(self._host.socket, select.POLLIN | select.POLLOUT)

    def receive(self, events: Mapping[int, int]) -> list[FromWorker] | None:
        if self._host.socket.fileno() in events:
            self._read()
        messages, self._messages = self._messages, []
        return None if self._disconnected and not messages else messages

    def send(self, message: ToWorker) -> None:
        self._host.send(message)

    def read_progress(self) -> ProgressSnapshot:
        return self._snapshot

    def end(self, grace: float) -> ExitReport:
        if self._exit_report is None:
            self._host.send(End(grace))
            self._wait(lambda: self._exit_report is not None, grace + _END_SECONDS)
        state = "does not answer" if self._host.open else "is gone, or its Ray actor is"
        return self._exit_report or ExitReport(lost=f"its node {self._node} {state}")

    def close(self) -> None:
        if self._host.socket.fileno() >= 0:
            self._host.close()  # at which the host kills the worker
            self._on_close()

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done() and self._host.open and (left := deadline - time.monotonic()) > 0:
            self._read(left)
        return done()

    def _read(self, seconds: float = 0.0) -> None:
        for message in self._host.receive(seconds):
            match message:
                case Started(pid):
                    self.pid = pid
                case ProgressUpdate(snapshot):
                    self._snapshot = snapshot
                case Output(line):
                    logger.info("On %s: %s", self._node, line)
                case Disconnected():
                    self._disconnected = True
                case Ended(exit_report):
                    self._exit_report = exit_report
                case _:
                    self._messages.append(message)
        self._disconnected |= not self._host.open


def _with_keepalive(channel: socket.socket) -> socket.socket:
    """A node that loses power closes nothing, so the kernel must probe for it."""
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(AttributeError, OSError):
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENT_NODE_SECONDS // 2)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENT_NODE_SECONDS)
    return channel
