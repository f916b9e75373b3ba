"""Finds the request that crashes workers, by running the suspects apart."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable

from selfright.frontend.requests.request import Request
from selfright.frontend.supervision.router import Assignment, Sequence
from selfright.protocol.encoder_decoder import EncoderInput
from selfright.protocol.messages import Pooling, Ready, Sampling, SequenceSpec

_CRASHES_TO_BLAME = 2
# A suspect is cleared once it has made this many tokens alone: enough to show that it gets through
# both recomputation and decoding, and few enough that the others hardly wait.
_TOKENS_TO_CLEAR = 4
_PROBE_ID = 2**62  # past any id that the journal will reach
_PROBE_PROMPT = 24


class CrashIsolator:
    """The worker keeps the suspects of a fatal step apart, in steps of their own.

    That is no help if the crash may have come from outside any step: from taking a request in, or
    from the thread that compiles its grammar. Then all that the worker held is isolated: the
    workers get one request at a time, and nothing else until it has been cleared or has ended.
    """

    def __init__(self) -> None:
        self._crashes_alone: Counter[Request] = Counter()
        self._queue: deque[list[Sequence]] = deque()  # the first is the one under way

    def note_crash(self, assignment: Assignment, ids: tuple[int, ...]) -> Request | None:
        """`ids` were in the worker's step, if it was in one. Returns the culprit, once known."""
        held = assignment.sequences
        suspects = [held[id_] for id_ in ids or held if id_ in held]
        requests = {sequence.request for sequence in suspects}
        _mark_suspects(suspects)
        if len(suspects) < len(ids) or not requests:  # one that has since left may have done it
            return None
        if len(requests) > 1:
            if not ids:
                self._isolate_all(assignment)
            return None
        request = requests.pop()
        if any(other.may_be_compiling and other.request is not request for other in held.values()):
            self._isolate_all(assignment)
            return None
        self._crashes_alone[request] += 1
        return request if self._crashes_alone[request] >= _CRASHES_TO_BLAME else None

    def note_tokens(self, sequence: Sequence) -> None:
        if 0 < sequence.alone_until <= len(sequence.choice.tokens):
            sequence.alone_until = 0
            self.forget(sequence.request)

    def forget(self, request: Request) -> None:
        self._crashes_alone.pop(request, None)

    def isolated(self) -> list[Sequence]:
        """While there are any, no other sequence may be given to a worker."""
        while self._queue:
            if uncleared := [
                s for s in self._queue[0] if s.alone_until and not s.choice.finish_reason
            ]:
                return uncleared
            self._queue.popleft()
        return []

    def _isolate_all(self, assignment: Assignment) -> None:
        """The newest goes first, so one that crashed a worker beside the cleared is next alone."""
        by_request: dict[Request, list[Sequence]] = {}
        for sequence in assignment.sequences.values():
            by_request.setdefault(sequence.request, []).append(sequence)
        _mark_suspects(assignment.sequences.values())
        self._queue.extendleft(by_request.values())


def probe_sequence(ready: Ready) -> SequenceSpec:
    """A request that is known to be harmless. If it crashes a worker, no suspect is to blame.

    Unlike the worker's own warm-up, it takes the whole path of a client's request.
    """
    context, vocab_size = ready.settled.max_model_len, ready.vocab_size
    length = min(_PROBE_PROMPT, max(context - _TOKENS_TO_CLEAR, 1))
    prompt = [token % vocab_size for token in range(length)]
    spec = SequenceSpec(id=_PROBE_ID, prompt=prompt, cache_salt="probe")
    if (limits := ready.encoder_limits) and limits.samples:
        spec.encoder_input = EncoderInput(limits.length, b"", samples=bytes(4))
    elif limits:
        spec.encoder_input = EncoderInput(length, b"", prompt)
    if ready.pooling_tasks:
        spec.pooling = Pooling(task=ready.pooling_tasks[0])
    else:
        spec.sampling = Sampling(seed=0, max_tokens=_TOKENS_TO_CLEAR, vocab_limit=vocab_size)
    return spec


def _mark_suspects(sequences: Iterable[Sequence]) -> None:
    for sequence in sequences:
        sequence.alone_until = len(sequence.choice.tokens) + _TOKENS_TO_CLEAR
