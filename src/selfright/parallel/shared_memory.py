"""Collectives for ranks on one host: values go through shared memory, and pipes wake the readers.

The memory is a nameless file, so it goes with the last rank however that ends. Each rank writes
only its own slots, and uses each pair of them in turn, so that it can fill one while the other is
still being read. A write to a pipe, and the read of it, order the accesses on any processor.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from selfright.ops.matrices import Floats
from selfright.parallel.layout import Layout
from selfright.parallel.waiting import Waiter

MAX_RANKS = 250  # a rank's number is one byte, and its files cross a socket in one message
_SLOT_FLOATS = 1 << 20  # the widest row; memory that is never touched costs nothing
_PIECE_FLOATS = 1 << 18  # more rows than this go in pieces, which stay in the CPU's cache
_SHARED_SUM_FLOATS = 1 << 14  # from here on, sharing out a sum saves more than a round costs
_STAGE, _PIPELINE = 0, 1  # the two pairs of slots


def create_files(world: int) -> list[list[int]]:
    """For each rank: the memory, its own pipe's reading end, and every pipe's writing end."""
    try:
        memory = os.memfd_create("selfright-ranks")
    except (AttributeError, OSError):  # not Linux, or a forbidden system call
        with tempfile.TemporaryFile() as file:
            memory = os.dup(file.fileno())
    os.ftruncate(memory, world * 2 * 2 * _SLOT_FLOATS * 4)
    readers, writers = zip(*(os.pipe() for _ in range(world)), strict=True)
    return [[memory, reader, *writers] for reader in readers]


class SharedMemoryGroup:
    def __init__(self, layout: Layout, files: Sequence[int], waiter: Waiter) -> None:
        memory, self._inbox, *self._pipes = files
        self._layout = layout
        self._waiter = waiter
        slots = np.frombuffer(mmap.mmap(memory, 0), np.float32)
        self._slots = slots.reshape(layout.world, 2, 2, _SLOT_FLOATS)
        self._name = bytes([layout.rank])
        self._peers = [rank for rank in layout.stage_ranks if rank != layout.rank]
        # Notifications so far from each rank. A peer's count its rounds, the upstream rank's the
        # pieces that it has sent, and the downstream rank's those that it has finished with.
        self._notifications = [0] * layout.world
        self._rounds = self._sent = self._received = 0

    def all_reduce(self, x: Floats, out: Floats) -> None:
        size, width = self._layout.tensor_size, x.shape[1]
        for rows in _pieces(len(x), width):
            count = len(x[rows])
            parts = self._exchange(x[rows], [(count, width)] * size)
            if size <= 2 or count < size or count * width < _SHARED_SUM_FLOATS:
                _add_in_order(parts, out[rows])
                continue
            # Each rank sums some of the rows: the same additions, and so the same bits.
            shares = [slice(count * n // size, count * (n + 1) // size) for n in range(size)]
            own, whole = shares[self._layout.tensor_rank], out[rows]
            _add_in_order([part[own] for part in parts], whole[own])
            sums = self._exchange(whole[own], [whole[share].shape for share in shares])
            for share, values in zip(shares, sums, strict=True):
                whole[share] = values

    def all_gather(self, x: Floats, out: Floats, widths: Sequence[int]) -> None:
        starts = list(accumulate(widths, initial=0))
        for rows in _pieces(len(x), max(widths)):
            parts = self._exchange(x[rows], [(len(x[rows]), width) for width in widths])
            for part, start in zip(parts, starts, strict=False):
                out[rows, start : start + part.shape[1]] = part

    def send(self, x: Floats) -> None:
        layout = self._layout
        for rows in _pieces(*x.shape):
            self._await(layout.downstream, self._sent - 1, "take its activations")
            self._slot(layout.rank, _PIPELINE, self._sent, x[rows].shape)[...] = x[rows]
            self._sent += 1
            self._notify(layout.downstream)

    def receive(self, out: Floats) -> None:
        upstream = self._layout.upstream
        for rows in _pieces(*out.shape):
            self._await(upstream, self._received + 1, "send its activations")
            out[rows] = self._slot(upstream, _PIPELINE, self._received, out[rows].shape)
            self._received += 1
            self._notify(upstream)

    def _exchange(self, own: Floats, shapes: Sequence[tuple[int, ...]]) -> list[Floats]:
        """Every rank's part, in rank order, valid until the next exchange."""
        ranks = zip(self._layout.stage_ranks, shapes, strict=True)
        parts = [self._slot(rank, _STAGE, self._rounds, shape) for rank, shape in ranks]
        parts[self._layout.tensor_rank][...] = own
        self._rounds += 1
        for peer in self._peers:
            self._notify(peer)
        for peer in self._peers:
            self._await(peer, self._rounds, "join a collective")
        return parts

    def _slot(self, rank: int, pair: int, turn: int, shape: tuple[int, ...]) -> Floats:
        slot: Floats = self._slots[rank, pair, turn % 2, : shape[0] * shape[1]]
        return slot.reshape(shape)

    def _notify(self, rank: int) -> None:
        """Never blocks: no rank gets more than two notifications ahead of another."""
        try:
            os.write(self._pipes[rank], self._name)
        except OSError as error:
            self._waiter.lose(f"rank {rank}", error)

    def _await(self, rank: int, count: int, purpose: str) -> None:
        while self._notifications[rank] < count:
            self._waiter.until_ready(self._inbox, f"rank {rank} to {purpose}")
            for sender in os.read(self._inbox, 4096):
                self._notifications[sender] += 1


def _pieces(rows: int, width: int) -> Iterator[slice]:
    if width > _SLOT_FLOATS:
        raise ValueError(f"Ranks exchange rows of up to {_SLOT_FLOATS} values, not {width}.")
    step = max(_PIECE_FLOATS // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _add_in_order(parts: Sequence[Floats], out: Floats) -> None:
    if len(parts) == 1:
        out[...] = parts[0]
        return
    with np.errstate(all="ignore"):  # the sampler reports a row that is not finite
        np.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part
