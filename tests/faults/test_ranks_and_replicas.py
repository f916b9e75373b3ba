"""With several processes, a fault costs no stream either, and the report names the right one."""

import os
import random
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from selfright.protocol.errors import ConfigError, EngineDeadError, RequestError, UnavailableError
from selfright.sampling_params import SamplingParams
from tests.faults.support import (
    DEADLINE,
    SHORT_FREEZE,
    count,
    in_background,
    interrupted,
    last_five_lines,
    poison,
    running_engine,
    stream_all,
    tiny_config,
    varied_jobs,
)
from tests.support.fake_host import fake_host
from tests.support.server import wait_until
from tests.support.wide import wide_only

HOW = {signal.SIGKILL: "was killed by SIGKILL", signal.SIGSTOP: "was frozen by a stop signal"}


def any_alive(pids):
    return any(map(psutil.pid_exists, pids))


def wait_for_every_replica(engine):
    wait_until(lambda: all(restart.recovered_after for restart in engine.restarts))


@pytest.mark.parametrize("form", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.wide(sample=1)
def test_a_lost_rank_is_the_one_named_and_its_group_restarts(faults, engine_log, form):
    strikes = [(0, signal.SIGKILL), (1, signal.SIGSTOP), (1, signal.SIGKILL), (0, signal.SIGSTOP)]
    with running_engine(tiny_config(**{form: 2}), faults.environment | SHORT_FREEZE) as engine:
        undisturbed = stream_all(engine, varied_jobs())
        for rank, number in strikes:
            [pids] = engine.worker_pids
            assert interrupted(engine, faults, varied_jobs(), number, pid=pids[rank]) == undisturbed
            assert engine.restarts[-1].cause.startswith(f"Rank {rank} (pid {pids[rank]},")
            assert HOW[number] in engine.restarts[-1].cause
            assert not any_alive(pids)
        assert len(engine.restarts) == len(strikes)
    assert not any("RankLost" in message or "Traceback" in message for message in engine_log)


@pytest.mark.parametrize("number", HOW)
@pytest.mark.wide(sample=1)
def test_a_rank_lost_in_the_first_start_is_named_and_leaves_nothing(faults, number):
    faults.set(load="hold")
    config = tiny_config(tensor_parallel_size=2)
    with running_engine(config, faults.environment | SHORT_FREEZE, wait=False) as engine:
        faults.wait_held()
        [pids] = engine.worker_pids
        os.kill(pids[1], number)
        faults.set()
        with pytest.raises(EngineDeadError) as raised:
            engine.wait_ready()
        assert not any_alive(pids)
    ending = last_five_lines(str(raised.value))
    assert f"Rank 1 (pid {pids[1]}," in ending
    assert HOW[number] in ending


@pytest.mark.wide
def test_a_request_that_crashes_only_a_follower_is_still_found(faults):
    faults.set(spare_leader=True)
    with running_engine(tiny_config(tensor_parallel_size=2), faults.environment) as engine:
        undisturbed = stream_all(engine, varied_jobs())
        replies = stream_all(engine, [*varied_jobs(), (poison("segfault"), SamplingParams())])
    _, message = replies.pop((len(varied_jobs()), 0)).finish
    assert "crashed the worker twice" in message
    assert "Rank 1 (pid" in message
    assert replies == undisturbed


def test_a_dead_replicas_streams_move_and_its_deaths_do_not_stop_the_rest(faults):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "1"}
    with running_engine(tiny_config(data_parallel_size=2), environment) as engine:
        undisturbed = stream_all(engine, varied_jobs())
        faults.set(hold_at=36, load="exit")
        replies = in_background(stream_all, engine, varied_jobs())
        faults.wait_held()
        [[first], [second]] = engine.worker_pids
        os.kill(second, signal.SIGKILL)
        wait_until(lambda: count(engine, "resumed_streams"))
        faults.set(load="exit")  # no replacement can start
        assert replies.result(DEADLINE) == undisturbed
        wait_until(lambda: len(engine.restarts) >= 3)
        assert engine.ready
        assert engine.restarts[0].cause.startswith(f"The worker of replica 1 (pid {second},")

        os.kill(first, signal.SIGKILL)
        with pytest.raises(EngineDeadError, match=r"The first cause: .* SIGKILL"):
            stream_all(engine, varied_jobs())


@pytest.mark.wide
def test_chaos_among_ranks_and_replicas_changes_no_reply(faults):
    chance, calm = random.Random(7), threading.Event()
    config = tiny_config(tensor_parallel_size=2, data_parallel_size=2)
    with running_engine(config, faults.environment | SHORT_FREEZE) as engine:
        undisturbed = stream_all(engine, varied_jobs())

        def keep_asking():
            rounds = 0
            while not calm.is_set():
                assert stream_all(engine, varied_jobs()) == undisturbed
                rounds += 1
            return rounds

        def strike(replica, ranks, number):
            pids, deaths = wait_until(lambda: engine.worker_pids[replica]), len(engine.restarts)
            time.sleep(chance.uniform(0, 0.3))
            for rank in ranks:
                with suppress(ProcessLookupError):  # the first kill may have ended the group
                    os.kill(pids[rank], number)
            wait_until(lambda: len(engine.restarts) > deaths and not any_alive(pids))
            names = tuple(f"Rank {rank} of replica {replica} (pid {pids[rank]}," for rank in ranks)
            [restart] = engine.restarts[deaths:]
            assert restart.cause.startswith(names)
            assert HOW[number] in restart.cause

        faults.set(step_seconds=0.02)
        client = in_background(keep_asking)
        try:
            for ranks in (*wide_only([0], [1]), [0, 1]):
                replica, (first, second) = chance.randrange(2), chance.sample(list(HOW), 2)
                strike(replica, ranks, first)  # under load
                strike(replica, [chance.randrange(2)], second)  # as it starts again
                strike(1 - replica, ranks, signal.SIGKILL)  # so that for a while none is left
                wait_for_every_replica(engine)
        finally:
            calm.set()
            faults.set()
        assert client.result(DEADLINE)
        assert count(engine, "resumed_streams") > 0


@pytest.mark.wide
def test_replicas_are_added_and_retired_under_open_streams(faults, tmp_path):
    host = fake_host(tmp_path, memory=4 * 2**30, quota=1)
    with running_engine(tiny_config(), faults.environment | host) as engine:
        undisturbed = stream_all(engine, varied_jobs())
        faults.set(load="hold")
        growing = engine.scale(3)
        faults.wait_held()
        assert engine.is_scaling
        with pytest.raises(UnavailableError, match="already scaling"):
            engine.scale(2).result(DEADLINE)
        assert stream_all(engine, varied_jobs()) == undisturbed  # it serves meanwhile
        faults.set(hold_at=36)
        growing.result(DEADLINE)
        pids = [pid for [pid] in engine.worker_pids]
        assert len(pids) == engine.replicas == 3

        replies = in_background(stream_all, engine, varied_jobs())
        faults.wait_held()
        engine.scale(1, drain_seconds=0.2).result(DEADLINE)
        assert count(engine, "resumed_streams") >= 2
        assert not any_alive(pids[1:])
        faults.set(load="exit")
        assert replies.result(DEADLINE) == undisturbed

        with pytest.raises(EngineDeadError, match=r"replica 1 .* exited with status 7"):
            engine.scale(2).result(DEADLINE)
        faults.set()
        with pytest.raises(RequestError, match="from 1 to"):
            engine.scale(0)
        with pytest.raises(ConfigError, match="memory"):
            engine.scale(1000).result(DEADLINE)
        assert (engine.worker_pids, engine.is_scaling, engine.restarts) == ([pids[:1]], False, [])
        assert stream_all(engine, varied_jobs()) == undisturbed
