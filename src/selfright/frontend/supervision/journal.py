"""The record of every live sequence. All that a worker holds can be rebuilt from it.

Only the supervisor's thread changes it. A sequence is either assigned to one replica or in the
backlog, so resuming it after a death and moving it to another replica are the same thing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from selfright.frontend.metrics import Metrics
from selfright.frontend.requests.request import Request
from selfright.frontend.supervision.crash_isolation import CrashIsolator
from selfright.frontend.supervision.holdings import LiveSequences
from selfright.frontend.supervision.router import Assignment, Router, Sequence
from selfright.protocol.errors import RequestError, RequestFailedError, SelfrightError
from selfright.protocol.messages import Fault, SequenceSpec, Sibling, Submit, Update
from selfright.system.fair_queue import FairQueue, Share
from selfright.system.log import get_logger

logger = get_logger(__name__)

_AFTER_ALL = 2**63  # a priority is a 64-bit integer


class WorkerError(Exception):
    """Stands for an exception in the worker, so that its traceback is shown as a cause."""


class Journal:
    def __init__(self, by_priority: bool, metrics: Metrics, seats: int) -> None:
        self.live = LiveSequences()  # with those that are on their way here
        self.isolator = CrashIsolator()
        self.is_held = False  # by a pause: no worker is given anything
        self._metrics = metrics
        self._by_priority = by_priority
        self._next_id = 1
        self._first_ids: dict[Request, int] = {}  # a request's sequences have consecutive ids
        self._by_name: dict[str, set[Request]] = {}
        self._sequences: dict[int, Sequence] = {}
        self._backlog = FairQueue[Sequence](seats)  # an assigned sequence holds a place in it
        self._updated: dict[Request, None] = {}
        self._sharers: dict[Request, list[Assignment]] = {}  # workers that keep its spec

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def request_count(self) -> int:
        return len(self._first_ids)

    def add(self, request: Request) -> None:
        self._first_ids[request] = self._next_id
        self._by_name.setdefault(request.request_id, set()).add(request)
        priority = request.priority if self._by_priority else 0
        if request.background:
            priority = _AFTER_ALL
        for choice in request.choices:
            self._sequences[self._next_id] = Sequence(self._next_id, request, choice, priority)
            self._queue(self._sequences[self._next_id])
            self._next_id += 1
        if request.adapter:
            self._metrics.count_adapter(request.adapter.name, waiting=len(request.choices))

    def apply(self, assignment: Assignment, update: Update, began: float, now: float) -> bool:
        """Whether the update delivered anything. Whatever goes wrong fails its request alone."""
        sequence = assignment.sequences.get(update.id)
        if sequence is None:  # it ended here first, by an abort or a stop string
            return False
        request, choice, sequence.acknowledged = sequence.request, sequence.choice, True
        if not choice.scheduled_at:
            request.note_scheduled(choice, began, update.cached_tokens)
            if request.adapter:
                self._metrics.count_adapter(request.adapter.name, waiting=-1, running=1)
        choice.preemptions += update.preemptions
        previous_at = choice.last_token_at
        try:
            added = request.apply(choice, update, now)
        except BaseException as error:  # a panic in the tokenizer's Rust is not an Exception
            self._fail(request, Fault.of(error), "its output was being decoded", error, now)
            return False
        if delivered := bool(added or update.pooled):
            self._metrics.count_tokens(request, choice, added, previous_at, now)
            self._updated[request] = None
            assignment.note_prompt_done(sequence)
        self.isolator.note_tokens(sequence)
        if choice.finish_reason:
            self._retire(sequence, now, tell_worker=update.finish is None)
            if request.finished:
                self._forget(request)
        elif update.finish == "error":
            fault = update.fault or Fault("RuntimeError", "the worker gave no reason")
            self._fail(request, fault, "the worker ran it", WorkerError(fault.traceback), now)
        return delivered

    def end(self, request: Request, error: SelfrightError | None, now: float) -> None:
        """Fails a request, or with no error aborts it. One that has ended is left as it is."""
        first = self._first_ids.get(request)
        if first is None:
            return
        request.end(error)
        for id_ in range(first, first + len(request.choices)):
            if id_ in self._sequences:
                self._retire(self._sequences[id_], now, tell_worker=True)
        self._forget(request)

    def named(self, request_id: str) -> list[Request]:
        return list(self._by_name.get(request_id, ()))

    def requests(self) -> list[Request]:
        return list(self._first_ids)

    def take_updated(self) -> list[Request]:
        """The requests whose callers have something to take."""
        updated = [request for request in self._updated if request.has_output]
        self._updated.clear()
        return updated

    def dispatch(self, assignments: list[Assignment]) -> dict[Assignment, Submit]:
        """Hands out as much of the backlog as these workers have room for."""
        if self.is_held:
            return {}
        router = Router(assignments)
        admitted: dict[Assignment, list[Sequence]] = {}

        def place(sequence: Sequence) -> bool:
            if assignment := router.place(sequence):
                admitted.setdefault(assignment, []).append(sequence)
                self._backlog.hold(sequence.share)
                self._unqueue(sequence)
            return assignment is not None

        isolated = self.isolator.isolated()
        for waiting in (sequence for sequence in isolated if sequence.assignment is None):
            place(waiting)
        # Where one tenant's next has no room, another's may.
        while not isolated and any(map(place, self._next_of_each_tenant())):
            pass
        return {each: Submit(self._specs(each, sequences)) for each, sequences in admitted.items()}

    def take_back(self, assignment: Assignment, shorter_than: float = math.inf) -> None:
        """Its worker is gone, so what it held goes to the head of the backlog.

        Sequences that are not shorter than that, and that the worker had begun, stay.
        """
        held = assignment.sequences.values()
        taken = [each for each in held if each.length < shorter_than or not each.acknowledged]
        self._metrics.resumed.inc(len(taken))
        for sequence in taken:
            assignment.remove(sequence)
            self._queue(sequence)
            self._backlog.release(sequence.share)

    def _specs(self, assignment: Assignment, sequences: Iterable[Sequence]) -> list[SequenceSpec]:
        """However many choices a request has, a worker gets its prompt and options once."""
        specs = []
        for (request, alone_until), run in itertools.groupby(
            sequences, lambda sequence: (sequence.request, sequence.alone_until)
        ):
            first, *others = run
            sharers = self._sharers.get(request, [])
            if assignment in sharers:
                choice = first.choice
                spec = SequenceSpec(
                    id=first.id, prompt=[], choice=choice.index, output=choice.tokens
                )
            else:
                spec = request.spec(first.id, first.choice)
                if len(others) + 1 < len(request.choices):
                    sharers = self._sharers[request] = [*sharers, assignment]
            if assignment in sharers:
                spec.shared_as = self._shared_id(request)
            spec.alone_until = alone_until
            spec.siblings = [Sibling(s.id, s.choice.index, s.choice.tokens) for s in others]
            specs.append(spec)
        return specs

    def _shared_id(self, request: Request) -> int:
        return -self._first_ids[request]  # no sequence's id is negative

    def _next_of_each_tenant(self) -> Iterable[Sequence]:
        """Of the best priority: where that has no room, no worse one has."""
        heads = self._backlog.heads(per_tenant=1)
        return next(itertools.groupby(heads, lambda sequence: sequence.priority), (0, ()))[1]

    def _queue(self, sequence: Sequence) -> None:
        self._backlog.add(*_place_in_backlog(sequence), sequence)

    def _unqueue(self, sequence: Sequence) -> None:
        self._backlog.remove(*_place_in_backlog(sequence))

    def _fail(
        self, request: Request, fault: Fault, when: str, cause: BaseException, now: float
    ) -> None:
        error: SelfrightError
        if fault.type == RequestError.__name__:
            error = RequestError(fault.message)
        else:
            error = RequestFailedError(
                f"This request failed while {when}, and no other was affected. "
                f"{fault.type}: {fault.message}"
            )
            error.__cause__ = cause
            whole = fault.traceback.rstrip() or f"{fault.type}: {fault.message}"
            name, about = request.request_id, {"subject": request.subject}
            logger.error("Request %r failed while %s:\n%s", name, when, whole, extra=about)
        self.end(request, error, now)

    def _retire(self, sequence: Sequence, now: float, tell_worker: bool) -> None:
        request, choice = sequence.request, sequence.choice
        del self._sequences[sequence.id]
        self.live.change(request, -1)
        self._metrics.count_finish(request, choice, now)
        self._updated[request] = None
        if request.adapter:
            begun = bool(choice.scheduled_at)
            self._metrics.count_adapter(request.adapter.name, waiting=begun - 1, running=-begun)
        if assignment := sequence.assignment:
            assignment.remove(sequence)
            if tell_worker:
                assignment.aborted.append(sequence.id)
            self._backlog.release(sequence.share)
        else:
            self._unqueue(sequence)

    def _forget(self, request: Request) -> None:
        for assignment in self._sharers.pop(request, ()):
            assignment.aborted.append(self._shared_id(request))
        del self._first_ids[request]
        self.isolator.forget(request)
        self._by_name[request.request_id].remove(request)
        if not self._by_name[request.request_id]:
            del self._by_name[request.request_id]


def _place_in_backlog(sequence: Sequence) -> tuple[Share, tuple[int, int]]:
    """Those that had begun go first, the cheapest to recompute leading. The rest share fairly."""
    if sequence.choice.scheduled_at:
        return Share((sequence.priority, 0), "", 0), (sequence.length, sequence.id)
    return sequence.share, (0, sequence.id)
