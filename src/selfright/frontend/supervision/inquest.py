"""Finds the request that crashes workers, by running the suspects apart."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable

from selfright.frontend.requests.request import Request
from selfright.frontend.supervision.router import Sequence, Share
from selfright.protocol.messages import Pooling, Ready, Sampling, SequenceSpec

_CRASHES_TO_BLAME = 2
# A suspect is cleared once it has made this many tokens alone: enough to show that it gets through
# both recomputation and decoding, and few enough that the others hardly wait.
_PROBATION_TOKENS = 4
_CONTROL_ID = 2**62  # past any id that the journal will reach
_CONTROL_PROMPT = 24


class Inquest:
    """The worker keeps the suspects of a fatal step apart, in steps of their own.

    That is no help if the crash may have come from outside any step: from taking a request in, or
    from the thread that compiles its grammar. Then all that the worker held is put on trial: the
    workers get one request at a time, and nothing else until it has been cleared or has ended.
    """

    def __init__(self) -> None:
        self._crashes_alone: Counter[Request] = Counter()
        self._trials: deque[list[Sequence]] = deque()  # the first is the one under way

    def note_crash(self, share: Share, ids: tuple[int, ...]) -> Request | None:
        """`ids` were in the worker's step, if it was in one. Returns the culprit, once known."""
        held = share.sequences
        suspects = [held[id_] for id_ in ids or held if id_ in held]
        requests = {sequence.request for sequence in suspects}
        _suspect(suspects)
        if len(suspects) < len(ids) or not requests:  # one that has since left may have done it
            return None
        if len(requests) > 1:
            if not ids:
                self._put_on_trial(share)
            return None
        request = requests.pop()
        if any(other.may_be_compiling and other.request is not request for other in held.values()):
            self._put_on_trial(share)
            return None
        self._crashes_alone[request] += 1
        return request if self._crashes_alone[request] >= _CRASHES_TO_BLAME else None

    def note_tokens(self, sequence: Sequence) -> None:
        if 0 < sequence.alone_until <= len(sequence.choice.tokens):
            sequence.alone_until = 0
            self.forget(sequence.request)

    def forget(self, request: Request) -> None:
        self._crashes_alone.pop(request, None)

    def on_trial(self) -> list[Sequence]:
        """While there are any, no other sequence may be given to a worker."""
        while self._trials:
            if open_ := [
                s for s in self._trials[0] if s.alone_until and not s.choice.finish_reason
            ]:
                return open_
            self._trials.popleft()
        return []

    def _put_on_trial(self, share: Share) -> None:
        """The newest goes first, so one that crashed a worker beside the cleared is next alone."""
        by_request: dict[Request, list[Sequence]] = {}
        for sequence in share.sequences.values():
            by_request.setdefault(sequence.request, []).append(sequence)
        _suspect(share.sequences.values())
        self._trials.extendleft(by_request.values())


def control_sequence(ready: Ready) -> SequenceSpec:
    """A request that is known to be harmless. If it crashes a worker, no suspect is to blame.

    Unlike the worker's own warm-up, it takes the whole way of a client's request.
    """
    context, vocab_size = ready.settled.max_model_len, ready.vocab_size
    length = min(_CONTROL_PROMPT, max(context - _PROBATION_TOKENS, 1))
    prompt = [token % vocab_size for token in range(length)]
    spec = SequenceSpec(id=_CONTROL_ID, prompt=prompt, cache_salt="control")
    if ready.pooling_tasks:
        spec.pooling = Pooling(task=ready.pooling_tasks[0])
    else:
        spec.sampling = Sampling(seed=0, max_tokens=_PROBATION_TOKENS, vocab_limit=vocab_size)
    return spec


def _suspect(sequences: Iterable[Sequence]) -> None:
    for sequence in sequences:
        sequence.alone_until = len(sequence.choice.tokens) + _PROBATION_TOKENS
