"""Collectives over torch.distributed: Gloo between CPUs, and NCCL between GPUs.

Both libraries choose a sum's order by the message's size, which would let a batch change a row's
bits. So they only move values, and the additions are made here, in rank order.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from selfright.parallel.commands import Channel
from selfright.parallel.layout import Layout
from selfright.parallel.stores import RelayedStore, tcp_store
from selfright.parallel.waiting import Waiter

_SHARED_SUM_VALUES = 1 << 16  # from here on, sharing out a sum saves more than a round costs


class DistributedGroup:
    def __init__(
        self,
        layout: Layout,
        channels: Sequence[Channel],
        address: str,
        on_gpu: bool,
        waiter: Waiter,
    ) -> None:
        """This rank listens only on `address`."""
        self._layout = layout
        self._waiter = waiter
        self._timeout = timedelta(seconds=waiter.deadline)
        self._peers = f"the other ranks of stage {layout.stage}"
        leads = layout.rank == layout.leader
        with self._waiting_for("the other ranks"):
            self._store = (
                tcp_store(channels, leads, address, waiter.deadline)
                if on_gpu
                else RelayedStore(channels, leads, waiter.deadline)
            )
            place = (address, on_gpu)
            self._stage = self._connect(
                f"stage {layout.stage}", layout.tensor_rank, layout.tensor_size, *place
            )
            self._pipeline = self._connect(
                f"pipeline {layout.tensor_rank}", layout.stage, layout.stages, *place
            )
            if not on_gpu:
                self._store.close()

    def all_reduce(self, x: Any, out: Any) -> None:
        if not len(x):
            return
        values, size = _packed(x).flatten(), self._layout.tensor_size
        if size <= 2 or len(values) < _SHARED_SUM_VALUES:
            total = _add_in_order(self._gather(values))
        else:
            padded = torch.nn.functional.pad(values, (0, -len(values) % size))
            shares = torch.empty_like(padded)
            with self._waiting_for(self._peers):
                self._stage.alltoall_base(shares, padded, [], [], dist.AllToAllOptions()).wait()
            total = torch.cat(self._gather(_add_in_order(shares.view(size, -1).unbind())))
        torch.as_tensor(out).copy_(total[: len(values)].view(x.shape))

    def all_gather(self, x: Any, out: Any, widths: Sequence[int]) -> None:
        if not len(x):
            return
        parts = self._gather(torch.nn.functional.pad(_packed(x), (0, max(widths) - x.shape[1])))
        whole = torch.as_tensor(out)
        for part, start, width in zip(parts, accumulate(widths, initial=0), widths, strict=False):
            whole[:, start : start + width] = part[:, :width]

    def send(self, x: Any) -> None:
        if len(x):
            with self._waiting_for(f"rank {self._layout.downstream}"):
                self._pipeline.send([_packed(x)], self._layout.stage + 1, 0).wait()

    def receive(self, out: Any) -> None:
        if len(out):
            whole = torch.as_tensor(out)
            values = whole.new_empty(whole.shape)
            with self._waiting_for(f"rank {self._layout.upstream}"):
                self._pipeline.recv([values], self._layout.stage - 1, 0).wait()
            whole.copy_(values)

    def _gather(self, values: torch.Tensor) -> list[torch.Tensor]:
        if self._stage is None:
            return [values]
        parts = [torch.empty_like(values) for _ in self._layout.stage_ranks]
        with self._waiting_for(self._peers):
            self._stage.allgather([parts], [values]).wait()
        return parts

    def _connect(self, name: str, rank: int, size: int, address: str, on_gpu: bool) -> Any:
        if size == 1:
            return None
        store = dist.PrefixStore(name, self._store)
        if on_gpu:
            if address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            return dist.ProcessGroupNCCL(store, rank, size, options)
        # Left to itself, Gloo listens wherever the host's name resolves, and warns if it does not.
        options = dist.ProcessGroupGloo._Options()
        options._timeout = self._timeout
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)]
        return dist.ProcessGroupGloo(store, rank, size, options)

    @contextmanager
    def _waiting_for(self, peer: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            with self._waiter.in_library():
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if time.monotonic() - started >= self._waiter.deadline:
                raise self._waiter.timeout_error(peer) from error
            self._waiter.lose(peer, str(error).partition("\n")[0].rstrip("."))


def _packed(x: Any) -> torch.Tensor:
    if isinstance(x, np.ndarray):
        return torch.from_numpy(np.require(x, requirements=["C", "W"]))
    return x.contiguous()


def _add_in_order(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return sum(parts[1:], parts[0])
