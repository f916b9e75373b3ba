"""Ranks as threads of one process."""

import queue
import threading

import numpy as np

from selfright.models.blocks.shard import Shard
from selfright.protocol.config import EngineConfig

_WAIT = 60


class Stage:
    def __init__(self, ranks):
        self.barrier = threading.Barrier(ranks, timeout=_WAIT)
        self.parts = [None] * ranks
        self.mail = [queue.SimpleQueue() for _ in range(ranks)]


class ThreadGroup:
    def __init__(self, stages, shard):
        self.stages, self.shard = stages, shard

    def _exchange(self, x):
        stage = self.stages[self.shard.stage]
        stage.parts[self.shard.tensor_rank] = np.array(x)
        stage.barrier.wait()
        parts = list(stage.parts)
        stage.barrier.wait()
        return parts

    def all_reduce(self, x, out):
        np.asarray(out)[:] = sum(self._exchange(x))

    def all_gather(self, x, out, widths):
        parts = self._exchange(x)
        assert [part.shape[1] for part in parts] == list(widths)
        np.asarray(out)[:] = np.concatenate(parts, axis=1)

    def send(self, x):
        self.stages[self.shard.stage + 1].mail[self.shard.tensor_rank].put(np.array(x))

    def receive(self, out):
        mail = self.stages[self.shard.stage].mail[self.shard.tensor_rank]
        np.asarray(out)[:] = mail.get(timeout=_WAIT)


def shards(tensor=1, pipeline=1, experts=False):
    config = EngineConfig(
        model="",
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        enable_expert_parallel=experts,
    )
    return [Shard.of(config, rank) for rank in range(tensor * pipeline)]


def thread_groups(ranks):
    stages = [Stage(ranks[0].tensor_size) for _ in range(ranks[0].stages)]
    return [ThreadGroup(stages, shard) for shard in ranks]
