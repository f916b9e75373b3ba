"""The key-value stores through which Gloo's and NCCL's ranks swap addresses."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from selfright.parallel.commands import Channel, Done, Entry, listen_on
from selfright.protocol.errors import RankLostError


class RelayedStore(dist.Store):  # type: ignore[misc]
    """For Gloo, which needs a store only while it connects. Entries travel through the leader.

    Unlike torch's own, it opens no port, and does not ask a name server about its peers, which can
    stall or warn even on loopback.
    """

    def __init__(self, channels: Sequence[Channel], leads: bool, seconds: float) -> None:
        super().__init__()
        self._channels = channels
        self._leads = leads
        self._seconds = seconds
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._readers = [
            threading.Thread(target=self._read, args=(channel,), name="store", daemon=True)
            for channel in channels
        ]
        for reader in self._readers:
            reader.start()

    def set(self, key: str, value: bytes) -> None:
        self._publish(Entry(key, value), None)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: Iterable[str], _timeout: timedelta | None = None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._values.keys() >= {*keys}, self._seconds):
                raise RuntimeError(f"No rank has set {keys}.")

    def close(self) -> None:
        """Gives the channels back. The leader goes on relaying until every follower is done."""
        if not self._leads:
            self._channels[0].send(Done())
        for reader in self._readers:
            reader.join()
        if self._leads:
            for channel in self._channels:
                channel.send(Done())

    def _read(self, channel: Channel) -> None:
        with suppress(RankLostError):  # the main thread will miss the same rank
            while isinstance(entry := channel.receive(f"{channel.peer} to connect"), Entry):
                self._publish(entry, channel)

    def _publish(self, entry: Entry, source: Channel | None) -> None:
        with self._changed:
            self._values[entry.key] = entry.value
            self._changed.notify_all()
            for channel in self._channels:
                if channel is not source:
                    channel.send(entry)


def tcp_store(channels: Sequence[Channel], leads: bool, address: str, seconds: float) -> Any:
    """For NCCL, which uses its store at any time. The leader serves it, on its own `address`."""
    timeout = timedelta(seconds=seconds)
    if not leads:
        entry = channels[0].receive(f"{channels[0].peer} to open its store")
        assert isinstance(entry, Entry), entry
        return dist.TCPStore(entry.key, int(entry.value), timeout=timeout)
    listener = listen_on(address)
    port = listener.getsockname()[1]
    for channel in channels:
        channel.send(Entry(address, b"%d" % port))
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
