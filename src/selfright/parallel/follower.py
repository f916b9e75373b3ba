"""A rank that holds a shard and nothing else: it runs what its leader sends."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import Any, NoReturn

from selfright.backends.interface import Backend, Program
from selfright.cache.store import ANSWERED, Store
from selfright.ops.matrices import LowRank, Matrix
from selfright.parallel.commands import Allocate, Build, Done, Keep, Load, Run, SetAdapter, Working
from selfright.parallel.micro_batches import micro_batches
from selfright.parallel.rendezvous import Member
from selfright.protocol.messages import Fault, Settled
from selfright.protocol.progress import ProgressPage

# How long phases that cannot advance the progress counter may take, on a cold, slow disk.
_RECORD_SECONDS = 300.0
_READ_SECONDS = 60.0


def follow(
    member: Member,
    progress: ProgressPage,
    record: Callable[[Settled], tuple[Backend, Program, Store | None]],
    open_adapter: Callable[[Any], Callable[[Matrix], LowRank | None]],
) -> NoReturn:
    [leader] = member.channels
    progress.enter("waiting for its leader's plan")
    first = leader.receive(f"{leader.peer} to plan")
    assert isinstance(first, Build), first
    progress.enter("checking the model", _RECORD_SECONDS)
    backend, program, store = record(first.settled)
    reported_at = time.monotonic()

    def on_progress(_done: int, _total: int) -> None:
        nonlocal reported_at
        progress.advance()
        if time.monotonic() - reported_at > member.waiter.deadline / 4:
            reported_at = time.monotonic()
            leader.send(Working())

    while True:
        progress.enter("waiting for its leader")
        command, refusal = leader.receive(None), None
        if isinstance(command, Run):
            progress.enter("running a step")
            for part in micro_batches(command.batch(), command.stages):
                program.run(part)
            continue
        if isinstance(command, Keep):
            assert store is not None
            progress.enter("keeping its cache")
            answer = store.do(command.task, command.entries)
            if command.task in ANSWERED:
                leader.send(Done(answer=answer))
            continue
        if isinstance(command, Load):
            progress.enter("loading weights", _READ_SECONDS)
            backend.load(on_progress)
        elif isinstance(command, Allocate):
            progress.enter("reserving its cache", _READ_SECONDS)
            backend.allocate_cache(command.pages, command.states)
            gc.freeze()  # what start-up made lives on, and no collection need walk it again
        elif isinstance(command, SetAdapter):
            progress.enter("loading an adapter", _READ_SECONDS)
            try:
                backend.set_adapter(command.slot, open_adapter(command.source))
            except Exception as error:  # it fails only the requests that use it
                refusal = Fault.of(error)
        leader.send(Done(refusal))
