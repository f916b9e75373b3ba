"""Rendezvous, collectives and waiting, with a thread for each rank and real sockets between."""

import os
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import fields
from functools import reduce

import numpy as np
import psutil
import pytest

from selfright.backends.interface import Batch
from selfright.parallel import numa
from selfright.parallel.commands import Run
from selfright.parallel.rendezvous import join
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError, RankLostError
from selfright.protocol.messages import Placement
from selfright.protocol.progress import ProgressPage

SHARED_MEMORY, GLOO = None, "127.0.0.1"


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def form(tensor_size, stages=1, address=SHARED_MEMORY, absent=(), before_meeting=None):
    """The members, and their progress pages."""
    config = EngineConfig(
        model="unused", tensor_parallel_size=tensor_size, pipeline_parallel_size=stages
    )
    ranks = [rank for rank in range(tensor_size * stages) if rank not in absent]
    pages, meeting = {rank: ProgressPage.create() for rank in ranks}, Future()

    def announce(leader_address):
        if before_meeting:
            before_meeting(leader_address)
        meeting.set_result(leader_address)

    def await_leader(seconds):
        return meeting.result() if wait([meeting], seconds).done else None

    def member(rank):
        placement = Placement(rank=rank, secret="ours", address=address)
        return join(config, placement, pages[rank], announce, await_leader)

    return on_each(member, ranks), pages


@pytest.fixture(scope="module", params=[SHARED_MEMORY, GLOO], ids=["memory", "gloo"])
def members(request):
    return form(3, 2, request.param)[0]


def values(rank, rows, width):
    """Strided, and of such mixed sizes that any other order of adding gives other bits."""
    random = np.random.default_rng([rank, rows, width])
    whole = random.standard_normal((rows, width + 3)) * 10 ** random.uniform(-3, 3, (rows, 1))
    return whole.astype(np.float32)[:, 1:-2]


def blank(rows, width):
    return np.full((rows, width + 2), np.nan, np.float32)[:, 1:-1]


SIZES = [(1, 5), (0, 5), (2, 40_000), (100, 1000), (1300, 700), (3, 1)]


def test_sums_keep_rank_order_at_every_size(members):
    def sums(member):
        results = [blank(*size) for size in SIZES]
        for size, out in zip(SIZES, results, strict=True):
            member.group.all_reduce(values(member.layout.rank, *size), out)
        return results

    for member, results in zip(members, on_each(sums, members), strict=True):
        for size, result in zip(SIZES, results, strict=True):
            parts = [values(rank, *size) for rank in member.layout.stage_ranks]
            assert np.array_equal(result, reduce(np.add, parts))
    assert not np.array_equal(results[3], reduce(np.add, [values(r, *SIZES[3]) for r in (5, 4, 3)]))


@pytest.mark.parametrize("rows", [0, 1, 900])
def test_uneven_parts_are_gathered_side_by_side(members, rows):
    widths = [700, 16, 333]

    def gather(member):
        layout, out = member.layout, blank(rows, sum(widths))
        member.group.all_gather(values(layout.rank, rows, widths[layout.tensor_rank]), out, widths)
        return out

    for member, result in zip(members, on_each(gather, members), strict=True):
        parts = zip(member.layout.stage_ranks, widths, strict=True)
        assert np.array_equal(result, np.hstack([values(r, rows, width) for r, width in parts]))


def test_a_stage_that_runs_ahead_overwrites_nothing(members):
    def pass_on(member):
        layout = member.layout
        if layout.stage == 1:
            time.sleep(0.1)
        for size in SIZES:
            if layout.stage == 0:
                member.group.send(values(layout.rank, *size))
            else:
                member.group.receive(out := blank(*size))
                assert np.array_equal(out, values(layout.upstream, *size))

    on_each(pass_on, members)


def test_a_batch_larger_than_a_socket_holds_arrives_whole(members):
    leader, follower = members[3], members[0]
    ints = np.arange(12, dtype=np.int32)
    batch = Batch(ints, ints[:2], ints[:1], ints.reshape(3, 4)[:, :2], ints[:0])
    batch.embeddings, batch.inputs = values(0, 2000, 500), {"x": values(1, 12, 2)}
    sides = [
        lambda: leader.channels[0].send(Run.of(batch)),
        lambda: follower.channels[0].receive("the batch").batch(),
    ]
    _, received = on_each(lambda side: side(), sides)
    for field in fields(Batch):
        np.testing.assert_equal(getattr(received, field.name), getattr(batch, field.name))
    assert (received.pages.dtype, received.embeddings.dtype) == (np.int32, np.float32)


def test_ranks_on_one_host_listen_only_on_loopback(members):
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1"}


@pytest.mark.parametrize("address", [SHARED_MEMORY, GLOO], ids=["memory", "gloo"])
def test_waiting_beats_sleeps_shows_no_progress_and_ends(address, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_RANK_TIMEOUT", "2")
    (waiting, _absent), pages = form(2, address=address)
    counter, heartbeats, cpu = pages[0].counter, pages[0].heartbeat, time.thread_time()
    with pytest.raises(RankLostError, match=r"waited 2 s for (rank 1|the other ranks)"):
        waiting.group.all_reduce(values(0, 1, 4), blank(1, 4))
    assert pages[0].counter == counter
    assert pages[0].heartbeat > heartbeats + 3
    assert time.thread_time() - cpu < 0.2


def test_a_rank_that_never_comes_is_named(monkeypatch):
    monkeypatch.setenv("SELFRIGHT_RANK_TIMEOUT", "0.2")
    with pytest.raises(RankLostError, match="for ranks 1, 2 to join"):
        form(3, absent=(1, 2))


def test_a_lost_peer_is_reported_only_after_a_silence(monkeypatch):
    monkeypatch.setenv("SELFRIGHT_RANK_TIMEOUT", "1")
    (leader, follower), pages = form(2)
    leader.channels.pop()._connection.close()
    started, heartbeats = time.monotonic(), pages[1].heartbeat
    with pytest.raises(RankLostError, match="lost its link to rank 0"):
        follower.channels[0].receive(None)
    assert time.monotonic() - started >= 1
    assert pages[1].heartbeat > heartbeats


def test_a_caller_without_the_secret_is_turned_away():
    stranger = socket.socket(socket.AF_UNIX)

    def call_first(leader_address):
        stranger.connect(leader_address.address)
        stranger.sendall(bytes(32) + (1).to_bytes(4, "little"))

    with stranger:
        members, _ = form(2, before_meeting=call_first)
        assert stranger.recv(10) == b""
    assert [member.leads for member in members] == [True, False]


@pytest.mark.parametrize("text", ["soon", "0", "inf"])
def test_a_bad_deadline_is_refused(monkeypatch, text):
    monkeypatch.setenv("SELFRIGHT_RANK_TIMEOUT", text)
    with pytest.raises(ConfigError, match="SELFRIGHT_RANK_TIMEOUT"):
        form(2)


@pytest.fixture
def pinned(tmp_path, monkeypatch):
    """The masks that are set on a host with four nodes of two CPUs, and one of memory alone."""
    for node, cpus in enumerate(["0,4", "1,5", "2,6", "3,7", ""]):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}" / "cpulist").write_text(f"{cpus}\n")
    masks = []
    monkeypatch.setattr(numa, "NODES_FOLDER", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: masks.append(sorted(cpus)))
    return masks


@pytest.mark.parametrize(
    ("slots", "masks"),
    [
        (2, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (8, [[node // 2, node // 2 + 4] for node in range(8)]),
        (3, []),
    ],
)
def test_ranks_are_pinned_where_the_nodes_divide_evenly(pinned, slots, masks):
    notes = [numa.pin(Placement(slot=slot, slots=slots)) for slot in range(slots)]
    assert pinned == masks
    assert ("not pinned" in notes[0][0]) == (not masks)


def test_a_host_that_forbids_pinning_only_earns_a_note(pinned, monkeypatch):
    def forbidden(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", forbidden)
    assert "refuses it" in numa.pin(Placement(slots=2))[0]
