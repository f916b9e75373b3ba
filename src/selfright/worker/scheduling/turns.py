"""Which streams get a token in this step, when there are too many for a short one."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, groupby, zip_longest
from operator import attrgetter

from selfright.system.fair_queue import FairQueue
from selfright.worker.scheduling.cost_model import CostModel
from selfright.worker.scheduling.sequence import Sequence

_LEAST_ROWS = 16  # fewer would waste much of a pass over the weights


def take_turns(
    streams: list[Sequence], queue: FairQueue[Sequence], cost_model: CostModel
) -> list[Sequence]:
    """`streams` are best first. A tenant that has its rank to itself gets a row for each request.

    The rest take turns at rows that are enough to be efficient, and few enough that a request
    with hundreds of sequences slows the others little.
    """
    if len(streams) <= _LEAST_ROWS:
        return streams
    chosen: list[Sequence] = []
    for _, equals in groupby(streams, attrgetter("share.rank")):
        chosen += _of_one_rank(list(equals), queue, cost_model, has_betters=bool(chosen))
    return chosen


def _of_one_rank(
    streams: list[Sequence], queue: FairQueue[Sequence], cost_model: CostModel, has_betters: bool
) -> list[Sequence]:
    share = streams[0].share
    if queue.is_even(share):
        return streams
    is_alone = queue.is_alone(share) and not has_betters
    seconds = cost_model.crowd_seconds if is_alone else cost_model.shared_seconds
    depth = sum(stream.allocation.computed for stream in streams) // len(streams)
    row_seconds = cost_model.seconds(depth, 1)
    if row_seconds * len(streams) <= seconds:
        return streams
    tenants: dict[str, dict[int, list[Sequence]]] = {}
    for stream in sorted(streams, key=attrgetter("last_step")):
        requests = tenants.setdefault(stream.share.tenant, {})
        requests.setdefault(stream.share.request, []).append(stream)
    rows = max(int(seconds / row_seconds), _LEAST_ROWS)
    if len(queue.parties(share)[0].members) == 1:
        rows += len(tenants[share.tenant])
    in_turn = _interleaved(_interleaved(requests.values()) for requests in tenants.values())
    return sorted(in_turn[:rows], key=attrgetter("arrival"))


def _interleaved(lists: Iterable[list[Sequence]]) -> list[Sequence]:
    return list(filter(None, chain.from_iterable(zip_longest(*lists))))
