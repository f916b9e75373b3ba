"""How ranks find each other, wherever they were started.

The leader listens, and announces where through the front end. Each follower connects and proves
itself with the group's secret. The listener is closed once all have come.
"""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import struct
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from hashlib import sha256
from importlib.util import find_spec

from selfright.backends.interface import Group
from selfright.parallel import shared_memory
from selfright.parallel.commands import Channel, listen_on
from selfright.parallel.layout import Layout
from selfright.parallel.waiting import HEARTBEAT_SECONDS, Waiter, deadline_from_environment
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.protocol.messages import LeaderAddress, Placement
from selfright.protocol.progress import ProgressPage

_HELLO = struct.Struct("<32sI")  # the secret's digest, and the rank
_WELCOME = b"!"  # any files of shared memory come with it
_HELLO_SECONDS = 10.0  # the longest that an unauthenticated caller can delay the group
_IMPORT_SECONDS = 120.0  # for torch, from a cold disk
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Member:
    layout: Layout
    group: Group
    channels: list[Channel]  # a leader's to each follower, or a follower's one to its leader
    waiter: Waiter

    @property
    def leads(self) -> bool:
        return self.layout.rank == self.layout.leader


def join(
    config: EngineConfig,
    placement: Placement,
    progress: ProgressPage,
    announce: Callable[[LeaderAddress], None],
    await_leader: Callable[[float], LeaderAddress | None],
) -> Member:
    """`announce` and `await_leader` reach the front end. The second takes a timeout."""
    layout = Layout(placement.rank, config.tensor_parallel_size, config.pipeline_parallel_size)
    waiter = Waiter(progress, deadline_from_environment())
    progress.enter("meeting its other ranks", _IMPORT_SECONDS)
    shares_memory = config.backend == "cpu" and placement.address is None
    _check(layout, shares_memory)
    digest = sha256(placement.secret.encode()).digest()
    if layout.rank == layout.leader:
        peers = _gather_followers(layout, placement.address, digest, announce, waiter)
        files = _send_files(layout, peers, shares_memory, waiter)
    else:
        heard = (await_leader(HEARTBEAT_SECONDS) for _ in waiter.heartbeats("its leader to start"))
        leader_address = next(filter(None, heard))
        connection, files = _connect_to_leader(layout, leader_address, digest, waiter)
        peers = {layout.leader: connection}
    channels = [Channel(peers[rank], rank, waiter) for rank in sorted(peers)]
    group: Group
    if shares_memory:
        group = shared_memory.SharedMemoryGroup(layout, files, waiter)
    else:
        from selfright.parallel.distributed import DistributedGroup

        address, on_gpu = placement.address or _LOOPBACK, config.backend == "cuda"
        group = DistributedGroup(layout, channels, address, on_gpu, waiter)
    return Member(layout, group, channels, waiter)


def _check(layout: Layout, shares_memory: bool) -> None:
    if shares_memory and layout.world > shared_memory.MAX_RANKS:
        raise ConfigError(
            f"One host can hold up to {shared_memory.MAX_RANKS} ranks of a model, and "
            f"--tensor-parallel-size times --pipeline-parallel-size is {layout.world}."
        )
    if not shares_memory and find_spec("torch") is None:
        raise ConfigError(
            "Ranks on several hosts exchange their values through PyTorch, which is not "
            "installed. Run `pip install torch` on every node."
        )


def _gather_followers(
    layout: Layout,
    address: str | None,
    digest: bytes,
    announce: Callable[[LeaderAddress], None],
    waiter: Waiter,
) -> dict[int, socket.socket]:
    with ExitStack() as cleanup:
        if address is None:
            # On Linux the name is in no file system, so a killed leader leaves nothing.
            name = f"\0selfright-{secrets.token_hex(8)}"
            if sys.platform != "linux":
                name = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "ranks")
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
            announce(LeaderAddress(name))
        else:
            listener = cleanup.enter_context(listen_on(address))
            announce(LeaderAddress(address, listener.getsockname()[1]))
        peers: dict[int, socket.socket] = {}
        while missing := [rank for rank in layout.followers if rank not in peers]:
            names = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
            waiter.until_ready(listener.fileno(), f"{names} to join")
            connection, _ = listener.accept()
            with waiter.in_library():
                rank = _read_hello(connection, digest)
            if rank in missing:
                peers[rank] = _without_delay(connection)
            else:
                connection.close()
        return peers


def _read_hello(connection: socket.socket, digest: bytes) -> int:
    """The caller's rank, or -1 if it lacks the secret."""
    connection.settimeout(_HELLO_SECONDS)
    with suppress(OSError, struct.error), connection.makefile("rb") as stream:
        offered, rank = _HELLO.unpack(stream.read(_HELLO.size))
        if hmac.compare_digest(offered, digest):
            return int(rank)
    return -1


def _send_files(
    layout: Layout, peers: dict[int, socket.socket], shares_memory: bool, waiter: Waiter
) -> list[int]:
    """Hands each follower its files, if it is to have any. Returns the leader's own."""
    files = shared_memory.create_files(layout.world) if shares_memory else [[]] * layout.world
    for rank, connection in peers.items():
        try:
            if shares_memory:
                socket.send_fds(connection, [_WELCOME], files[rank])
            else:
                connection.sendall(_WELCOME)
        except OSError as error:
            waiter.lose(f"rank {rank}", error)
    for theirs in {fd for fds in files for fd in fds} - set(files[layout.rank]):
        os.close(theirs)
    return files[layout.rank]


def _connect_to_leader(
    layout: Layout, leader_address: LeaderAddress, digest: bytes, waiter: Waiter
) -> tuple[socket.socket, list[int]]:
    leader = f"rank {layout.leader}"
    try:
        if leader_address.port:
            leader += f" at {leader_address.address} port {leader_address.port}"
            with waiter.in_library():
                connection = socket.create_connection(
                    (leader_address.address, leader_address.port), waiter.deadline
                )
        else:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(waiter.deadline)
            connection.connect(leader_address.address)
        connection.sendall(_HELLO.pack(digest, layout.rank))
        waiter.until_ready(connection.fileno(), f"{leader} to gather the group")
        welcome, files, _, _ = socket.recv_fds(connection, len(_WELCOME), layout.world + 2)
    except OSError as error:
        waiter.lose(leader, error)
    if not welcome:
        waiter.lose(leader, "it closed the connection")
    return _without_delay(connection), files


def _without_delay(connection: socket.socket) -> socket.socket:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
