"""What a leader tells its followers, what they answer, and the socket that carries both."""

from __future__ import annotations

import select
import socket
from collections import deque
from dataclasses import fields
from typing import Any

import msgspec
import numpy as np

from selfright.backends.interface import Batch
from selfright.cache.seals import Entry as CacheEntry
from selfright.cache.store import Task
from selfright.parallel.waiting import Waiter
from selfright.protocol.framing import FramedSocket
from selfright.protocol.messages import Fault, Settled

_BATCH_ARRAYS = [field.name for field in fields(Batch) if field.name != "inputs"]


class Entry(msgspec.Struct, tag=True):
    """Of a key-value store, while the group forms."""

    key: str
    value: bytes


class Build(msgspec.Struct, tag=True):
    settled: Settled


class Load(msgspec.Struct, tag=True):
    pass


class Allocate(msgspec.Struct, tag=True):
    pages: int
    states: int


class SetAdapter(msgspec.Struct, tag=True):
    slot: int
    source: Any


class Keep(msgspec.Struct, tag=True):
    """For the rank's store of the cache. Only some tasks are answered."""

    task: Task
    entries: list[CacheEntry]


class _Array(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    content: bytearray


class Run(msgspec.Struct, tag=True):
    """Not answered: the step's own collectives keep the ranks together."""

    arrays: dict[str, _Array | None]
    inputs: dict[str, _Array | None]
    stages: int  # for `micro_batches`, which every rank applies alike

    @classmethod
    def of(cls, batch: Batch, stages: int = 1) -> Run:
        arrays = {name: _pack(getattr(batch, name)) for name in _BATCH_ARRAYS}
        return cls(arrays, {name: _pack(values) for name, values in batch.inputs.items()}, stages)

    def batch(self) -> Batch:
        inputs = {name: _unpack(value) for name, value in self.inputs.items()}
        return Batch(**{name: _unpack(value) for name, value in self.arrays.items()}, inputs=inputs)


class Working(msgspec.Struct, tag=True):
    """A long command is advancing, so its deadline starts again."""


class Done(msgspec.Struct, tag=True):
    refusal: Fault | None = None  # of a command that may fail without harm to the rank
    answer: list[bool] = []


Message = Entry | Build | Load | Allocate | SetAdapter | Keep | Run | Working | Done


def _pack(value: Any) -> _Array | None:
    return (
        None if value is None else _Array(value.dtype.str, value.shape, bytearray(value.tobytes()))
    )


def _unpack(value: _Array | None) -> Any:
    return None if value is None else np.frombuffer(value.content, value.dtype).reshape(value.shape)


def listen_on(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


class Channel:
    """One end of the socket between a leader and a follower. It waits as `waiter` does."""

    def __init__(self, connected: socket.socket, peer: int, waiter: Waiter) -> None:
        self.peer = f"rank {peer}"
        self._connection = FramedSocket[Message](connected, Message)
        self._waiter = waiter
        self._received: deque[Message] = deque()

    def send(self, message: Message) -> None:
        connection = self._connection
        connection.send(message)
        while connection.has_unsent:
            awaited = f"{self.peer} to read"
            self._waiter.until_ready(connection.socket.fileno(), awaited, select.POLLOUT)
            connection.flush()
        if connection.error:
            self._waiter.lose(self.peer, connection.error)

    def receive(self, awaited: str | None) -> Message:
        connection = self._connection
        while not self._received:
            self._waiter.until_ready(connection.socket.fileno(), awaited)
            self._received += connection.read()
            if not connection.open:
                self._waiter.lose(self.peer, connection.error or "it closed the connection")
        return self._received.popleft()
