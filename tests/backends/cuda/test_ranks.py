"""Tensor parallelism over NCCL, on two GPUs or with both ranks on one."""

import signal

import pytest
import torch

from tests.faults.support import (
    Faults,
    interrupted,
    running_engine,
    stream_all,
    tiny_config,
    varied_jobs,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU")


def replies(faults, kills=False, **options):
    sharing = {"SHARE_ONE_GPU": "1"} if torch.cuda.device_count() < 2 else {}
    with running_engine(
        tiny_config(backend="cuda", **options), faults.environment | sharing
    ) as engine:
        undisturbed = stream_all(engine, varied_jobs())
        assert {reply.finish[0] for reply in undisturbed.values()} == {"length"}
        if kills:
            [[follower, _]] = engine.worker_pids
            again = interrupted(engine, faults, varied_jobs(), signal.SIGKILL, pid=follower)
            assert again == undisturbed
    return undisturbed


def test_graphs_that_hold_collectives_change_no_bit(tmp_path):
    faults = Faults(tmp_path)
    eager = replies(faults, tensor_parallel_size=2, enforce_eager=True)
    assert replies(faults, tensor_parallel_size=2) == eager


def test_streams_outlive_a_rank(tmp_path):
    replies(Faults(tmp_path), kills=True, tensor_parallel_size=2)


def test_two_stages_give_the_bits_of_one_rank(tmp_path):
    faults = Faults(tmp_path)
    assert replies(faults, pipeline_parallel_size=2) == replies(faults)
