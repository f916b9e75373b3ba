"""What the supervisor asks of a launcher: worker processes, wherever they run.

But for `Rank.end` and `close`, which take a few seconds at most, nothing here may block: one thread
supervises every replica.
"""

from __future__ import annotations

import select
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from selfright.protocol.messages import FromWorker, ToWorker


class Location(NamedTuple):
    """Where a rank runs."""

    address: str | None  # its node's IP; None if all of the engine's ranks are on this host
    slot: int  # its index among the engine's ranks on that node, those of other replicas included
    slots: int  # how many those are
    own_gpu: bool = False  # Ray has given it a GPU, and it sees no other


class ProgressSnapshot(NamedTuple):
    """A reading of a rank's progress page."""

    counter: int = 0
    heartbeat: int = 0  # it rises while the rank waits for a peer
    allowance: float = 0.0
    stopped: bool = False  # by a signal such as SIGSTOP


class ExitReport(NamedTuple):
    """What is known of a rank that has ended."""

    status: int | None = None  # as subprocess gives it; None if it had to be killed
    phase: str = ""
    operation: str = ""
    running: tuple[int, ...] = ()
    signal_sender: int = 0
    last_output: tuple[str, ...] = ()
    memory_limit: str | None = None  # after an OOM kill: "2.0 GiB, set by ..."
    lost: str | None = None  # if it could not be examined, why: "its node is gone"


class Rank(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def location(self) -> Location: ...

    @property
    def has_unsent(self) -> bool: ...

    def watch(self, poller: select.poll) -> None:
        """Registers the files whose events mean that `receive` has something to do."""

    def receive(self, events: Mapping[int, int]) -> list[FromWorker] | None:
        """The messages that have come, or None once it has disconnected and all have been given.

        `events` is the poll's result by file descriptor, and may hold none of this rank's.
        """

    def send(self, message: ToWorker) -> None:
        """Keeps what cannot be sent yet. Sending to a dead rank is no error."""

    def read_progress(self) -> ProgressSnapshot:
        """Cheap, and at most a quarter of a second old while the rank's node is alive."""

    def end(self, grace: float) -> ExitReport:
        """Gives it `grace` seconds to exit by itself, and then kills it."""

    def close(self) -> None:
        """Kills it if need be, and frees all that was held for it."""


class Launcher(Protocol):
    def launch(self, replica: int, replicas: int) -> Future[list[Rank]]:
        """Starts one replica's ranks, in rank order. `replicas` is how many there are to be.

        The future must end within a deadline. It fails with ConfigError if resources are missing.
        """

    def keeps_cache(self, replica: int) -> bool:
        """Whether its next ranks would find what the last ones had cached."""

    def drop_cache(self, replica: int) -> None:
        """Frees that memory, once the ranks have ended."""

    def close(self) -> None:
        """Ends whatever it has started, launches that are under way included."""
