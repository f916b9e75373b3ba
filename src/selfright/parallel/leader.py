"""The worker's side of a group: a back end whose loading, cache and steps reach every rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from selfright.backends.interface import Backend, Batch, Draw, Drawn, Footprint, Program
from selfright.cache.seals import Entry
from selfright.cache.store import ANSWERED, Store, Task
from selfright.ops import Forward
from selfright.ops.matrices import Floats, LowRank, Matrix
from selfright.parallel.commands import Allocate, Build, Done, Keep, Load, Message, Run, SetAdapter
from selfright.parallel.micro_batches import micro_batches
from selfright.parallel.rendezvous import Member
from selfright.protocol.errors import CheckpointError
from selfright.protocol.messages import Settled


class Ranks:
    """`backend` and `program` are the leader's own shard, which ends with the whole result.

    Steps are cut up for `stages` to work on at once. With 1, they stay whole.
    """

    def __init__(
        self, member: Member, settled: Settled, backend: Backend, program: Program, stages: int
    ) -> None:
        self._channels = member.channels
        self._backend = backend
        self.program = _GroupProgram(program, self._broadcast, stages)
        self._broadcast(Build(settled))

    @property
    def isa(self) -> str:
        return self._backend.isa

    def record(self, forward: Forward, max_rows: int, max_outputs: int) -> Program:
        """On the leader alone."""
        return self._backend.record(forward, max_rows, max_outputs)

    def footprint(self) -> Footprint:
        return self._backend.footprint()

    def load(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        self._broadcast(Load())
        self._backend.load(on_progress)
        self._await_all("load its weights")

    def allocate_cache(self, pages: int, states: int) -> None:
        self._broadcast(Allocate(pages, states))
        self._backend.allocate_cache(pages, states)
        self._await_all("reserve its cache")

    def set_adapter(self, slot: int, update_for: Callable[[Matrix], LowRank | None]) -> None:
        """The leader's part. A function cannot cross to the others: see `share_adapter`."""
        self._backend.set_adapter(slot, update_for)

    def share_adapter(self, slot: int, source: Any) -> None:
        """Has each follower read its part. If this raises, the slot holds nothing usable."""
        self._broadcast(SetAdapter(slot, source))
        self._await_all("load an adapter")

    def ask(self, store: Store, task: Task, entries: Sequence[Entry]) -> list[bool]:
        """Has the leader's `store`, and each follower's, do a task."""
        self._broadcast(Keep(task, list(entries)))
        answers = [store.do(task, entries)]
        if task in ANSWERED:
            answers += self._await_all("check its cache")
        return [all(verdicts) for verdicts in zip(*answers, strict=True)]

    def _broadcast(self, command: Message) -> None:
        for channel in self._channels:
            channel.send(command)

    def _await_all(self, task: str) -> list[list[bool]]:
        answers, refusals = [], []
        for channel in self._channels:  # every answer is read, so that none is left for later
            answer = None
            while not isinstance(answer, Done):
                answer = channel.receive(f"{channel.peer} to {task}")
            answers.append(answer.answer)
            if answer.refusal:
                refusals.append(f"{answer.refusal.message} (on {channel.peer})")
        if refusals:
            raise CheckpointError(refusals[0])
        return answers


class _GroupProgram:
    """It cannot run a step ahead, since a token still on the leader's device is on no other."""

    def __init__(self, program: Program, broadcast: Callable[[Message], None], stages: int) -> None:
        self._program = program
        self._broadcast = broadcast
        self._stages = stages

    def run(self, batch: Batch) -> None:
        """If it raises, the ranks are out of step, and the group must be replaced."""
        self._broadcast(Run.of(batch, self._stages))
        for part in micro_batches(batch, self._stages):
            self._program.run(part)

    def result(self, name: str | None = None) -> Floats:
        return self._program.result(name)

    def sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        return self._program.sample(draws)

    def timings(self) -> dict[str, float]:
        return self._program.timings()
