"""A rank on another node: the host that runs its worker there, and its stand-in here.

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

from selfright.frontend.processes.interface import Pulse, Rank, Remains, Seat
from selfright.frontend.processes.local import WorkerProcess, worker_environment
from selfright.frontend.processes.ray_wire import (
    Beat,
    Connection,
    End,
    Ended,
    HungUp,
    Output,
    Site,
    Started,
)
from selfright.protocol.messages import FromWorker, ToWorker
from selfright.system.log import get_logger
from selfright.weights.files.copies import sampled_digest

logger = get_logger(__name__)

_PULSE_SECONDS = 0.2
_CONNECT_SECONDS = 60.0
_SECRET_SECONDS = 5.0  # the longest that a stranger can hold a host up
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

    def serve(self, seat: Seat, settings: dict[str, str]) -> None:
        with self._listener, self._accept() as channel:
            front = Connection(channel, ToWorker | End)
            worker_log = logging.getLogger(WorkerProcess.__module__)
            worker_log.setLevel(logging.INFO)
            worker_log.addHandler(_Forwarder(front))
            environment = worker_environment() | settings
            environment.pop("OMP_NUM_THREADS", None)  # Ray's, not the user's
            if seat.own_gpu:  # whatever the front end sees, and even if Ray was told not to set it
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, self._gpus))
            with closing(WorkerProcess(environment, seat)) as worker:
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
    def __init__(self, front: Connection) -> None:
        super().__init__()
        self._front = front

    def emit(self, record: logging.LogRecord) -> None:
        self._front.send(Output(record.getMessage()))


def _relay(worker: Rank, front: Connection) -> None:
    """Until the front end hangs up."""
    talking, last, next_pulse = True, Pulse(), 0.0
    while front.open:
        poller = select.poll()
        front.watch(poller)
        if talking:
            worker.watch(poller)
        events = dict(poller.poll(1000 * _PULSE_SECONDS))
        if talking:
            messages = worker.receive(events)
            talking = messages is not None
            for message in [HungUp()] if messages is None else messages:
                front.send(message)
        for order in front.receive():
            if isinstance(order, End):
                talking = False
                front.send(Ended(worker.end(order.grace)))
            else:
                worker.send(order)
        if talking and time.monotonic() >= next_pulse and (pulse := worker.pulse()) != last:
            last, next_pulse = pulse, time.monotonic() + _PULSE_SECONDS
            front.send(Beat(pulse))


class RemoteRank:
    """A `Rank` whose worker a RankHost runs. Making one raises OSError if the host is gone."""

    def __init__(self, site: Site, on_close: Callable[[], None]) -> None:
        self.seat = site.seat
        self.pid = 0
        self._node, self._on_close = site.address, on_close
        self._messages: list[FromWorker] = []
        self._pulse = Pulse()
        self._hung_up = False
        self._remains: Remains | None = None
        channel = socket.create_connection((site.address, site.port), _CONNECT_SECONDS)
        with suppress(OSError):
            channel.sendall(site.secret)
        self._host = Connection(channel, FromWorker | Started | Beat | Output | HungUp | Ended)
        if not self._wait(lambda: self.pid > 0, _CONNECT_SECONDS):
            channel.close()
            raise ConnectionError(f"the Ray actor on {site.address} started no worker")

    @property
    def has_unsent(self) -> bool:
        return self._host.has_unsent

    def watch(self, poller: select.poll) -> None:
        self._host.watch(poller)
        if self._hung_up or self._messages:  # news that has been read already: wake at once
            poller.register(self._host.socket, select.POLLIN | select.POLLOUT)

    def receive(self, events: Mapping[int, int]) -> list[FromWorker] | None:
        if self._host.socket.fileno() in events:
            self._read()
        messages, self._messages = self._messages, []
        return None if self._hung_up and not messages else messages

    def send(self, message: ToWorker) -> None:
        self._host.send(message)

    def pulse(self) -> Pulse:
        return self._pulse

    def end(self, grace: float) -> Remains:
        if self._remains is None:
            self._host.send(End(grace))
            self._wait(lambda: self._remains is not None, grace + _END_SECONDS)
        fate = "does not answer" if self._host.open else "is gone, or its Ray actor is"
        return self._remains or Remains(lost=f"its node {self._node} {fate}")

    def close(self) -> None:
        if self._host.socket.fileno() >= 0:
            self._host.open = False
            self._host.socket.close()  # at which the host kills the worker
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
                case Beat(pulse):
                    self._pulse = pulse
                case Output(line):
                    logger.info("On %s: %s", self._node, line)
                case HungUp():
                    self._hung_up = True
                case Ended(remains):
                    self._remains = remains
                case _:
                    self._messages.append(message)
        self._hung_up |= not self._host.open
