"""The truth about every live sequence. All that a worker holds can be rebuilt from it.

Only the supervisor's thread changes it. A worker is given a bounded window of the sequences, so
neither its memory nor the cost of replacing it grows with the queue.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from selfright.config import EngineConfig
from selfright.errors import RequestError, RequestFailedError, SelfrightError
from selfright.frontend.metrics import Metrics
from selfright.frontend.request import Choice, Request
from selfright.log import get_logger
from selfright.messages import Abort, Fault, SequenceSpec, Sibling, Submit, ToWorker, Update

logger = get_logger(__name__)

_CRASHES_TO_BLAME = 2
# A suspect is cleared once it has made this many tokens alone: enough to show that it gets through
# both recomputation and decoding, and few enough that the others hardly wait.
_PROBATION_TOKENS = 4
_LEAST_WINDOW = 32


class WorkerError(Exception):
    """Stands for an exception in the worker, so that its traceback is shown as a cause."""


@dataclass(slots=True, eq=False)
class _Sequence:
    id: int
    request: Request
    choice: Choice
    rank: int  # its priority, if priorities count
    alone_until: int = 0


class Journal:
    def __init__(self, config: EngineConfig, metrics: Metrics) -> None:
        self.retired = 0  # sequences that have ever left it
        self._metrics = metrics
        self._by_priority = config.scheduling_policy == "priority"
        self._window = max(2 * config.max_num_seqs, _LEAST_WINDOW)
        self._next_id = 1
        self._first_ids: dict[Request, int] = {}  # a request's sequences have consecutive ids
        self._by_name: dict[str, set[Request]] = {}
        self._sequences: dict[int, _Sequence] = {}
        self._backlog: list[tuple[int, int]] = []  # a heap of (rank, id); ids may be stale
        self._sent: dict[int, _Sequence] = {}
        self._sent_ranks: Counter[int] = Counter()
        self._aborted: list[int] = []
        self._crashes_alone: dict[Request, int] = {}
        self._news: dict[Request, None] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def request_count(self) -> int:
        return len(self._first_ids)

    def add(self, request: Request) -> None:
        self._first_ids[request] = self._next_id
        self._by_name.setdefault(request.request_id, set()).add(request)
        rank = request.priority if self._by_priority else 0
        for choice in request.choices:
            self._sequences[self._next_id] = _Sequence(self._next_id, request, choice, rank)
            heapq.heappush(self._backlog, (rank, self._next_id))
            self._next_id += 1

    def apply(self, update: Update, began: float, now: float) -> bool:
        """Whether the update brought a new token. Whatever goes wrong fails its request alone."""
        sequence = self._sent.get(update.id)
        if sequence is None:  # it ended here first, by an abort or a stop string
            return False
        request, choice = sequence.request, sequence.choice
        previous_at = choice.last_token_at
        try:
            added = request.apply(choice, update, began, now)
        except BaseException as error:  # a panic in the tokenizer's Rust is not an Exception
            self._fail(request, Fault.of(error), "its output was being decoded", error, now)
            return False
        if added:
            self._metrics.count_tokens(request, added, previous_at, now)
            self._news[request] = None
        if 0 < sequence.alone_until <= len(choice.tokens):
            sequence.alone_until = 0
            self._crashes_alone.pop(request, None)
        if choice.finish_reason:
            self._retire(sequence, now, tell_worker=update.finish is None)
            if request.finished:
                self._forget(request)
        elif update.finish == "error":
            fault = update.fault or Fault("RuntimeError", "the worker gave no reason")
            self._fail(request, fault, "the worker ran it", WorkerError(fault.traceback), now)
        return added > 0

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

    def take_news(self) -> list[Request]:
        """The requests whose callers have something to take."""
        news = [request for request in self._news if request.has_output]
        self._news.clear()
        return news

    def orders(self) -> list[ToWorker]:
        """What the worker has yet to be told."""
        orders: list[ToWorker] = [Abort(self._aborted)] if self._aborted else []
        self._aborted = []
        admitted = []
        while self._backlog:
            rank, id_ = self._backlog[0]
            if id_ in self._sequences:
                if not self._has_room(rank):
                    break
                admitted.append(self._sequences[id_])
                self._sent[id_] = admitted[-1]
                self._sent_ranks[rank] += 1
            heapq.heappop(self._backlog)
        return [*orders, Submit(_specs(admitted))] if admitted else orders

    def resume(self) -> Submit:
        """All that the last worker held, for a new one: the cheapest to recompute go first."""
        self._aborted = []
        begun = [sequence for sequence in self._sent.values() if sequence.choice.scheduled_at]
        begun.sort(key=lambda s: len(s.request.prompt_token_ids) + len(s.choice.tokens))
        waiting = [sequence for sequence in self._sent.values() if not sequence.choice.scheduled_at]
        self._metrics.resumed.inc(len(self._sent))
        return Submit(_specs(begun + waiting))

    def suspect(self, ids: list[int]) -> Request | None:
        """Notes that a worker crashed on these sequences. Returns the request to blame, if any."""
        suspects = [self._sent[id_] for id_ in ids if id_ in self._sent]
        for sequence in suspects:
            sequence.alone_until = len(sequence.choice.tokens) + _PROBATION_TOKENS
        requests = {sequence.request for sequence in suspects}
        if len(requests) != 1 or len(suspects) != len(ids):
            return None
        request = requests.pop()
        self._crashes_alone[request] = self._crashes_alone.get(request, 0) + 1
        return request if self._crashes_alone[request] >= _CRASHES_TO_BLAME else None

    def _has_room(self, rank: int) -> bool:
        """Sequences of a worse priority take no room from this one."""
        if len(self._sent) < self._window:
            return True
        return sum(n for other, n in self._sent_ranks.items() if other <= rank) < self._window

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
            logger.error("Request %r failed while %s:\n%s", request.request_id, when, whole)
        self.end(request, error, now)

    def _retire(self, sequence: _Sequence, now: float, tell_worker: bool) -> None:
        del self._sequences[sequence.id]
        self.retired += 1
        self._metrics.count_finish(sequence.request, sequence.choice, now)
        self._news[sequence.request] = None
        if self._sent.pop(sequence.id, None):
            self._sent_ranks[sequence.rank] -= 1
            if not self._sent_ranks[sequence.rank]:
                del self._sent_ranks[sequence.rank]
            if tell_worker:
                self._aborted.append(sequence.id)

    def _forget(self, request: Request) -> None:
        del self._first_ids[request]
        self._crashes_alone.pop(request, None)
        self._by_name[request.request_id].remove(request)
        if not self._by_name[request.request_id]:
            del self._by_name[request.request_id]


def _specs(sequences: Iterable[_Sequence]) -> list[SequenceSpec]:
    """Neighbours from one request become siblings, so that its prompt is sent once for them."""
    specs = []
    for (request, alone_until), run in itertools.groupby(
        sequences, lambda sequence: (sequence.request, sequence.alone_until)
    ):
        first, *others = run
        sampling = request.sampling
        if sampling.prompt_logprobs is not None and request.choices[0].tokens:
            sampling = replace(sampling, prompt_logprobs=None)  # we have them
        specs.append(
            SequenceSpec(
                id=first.id,
                prompt=request.prompt_token_ids,
                sampling=sampling,
                choice=first.choice.index,
                output=first.choice.tokens,
                images=request.images,
                cache_salt=request.cache_salt,
                priority=request.priority,
                alone_until=alone_until,
                siblings=[Sibling(s.id, s.choice.index, s.choice.tokens) for s in others],
            )
        )
    return specs
