"""Places a recording's tensors in one arena."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from selfright.backends.cpu import native
from selfright.ops.recording import Recording, Tensor

_CACHE_LINE_FLOATS = 16


def place(recording: Recording) -> tuple[dict[Tensor, Any], int]:
    """Each tensor's native place, and the floats that the arena needs.

    A tensor's room is reused after its last call, and only at the same stride, so a small step
    touches just the first rows of a few buffers.
    """
    within: dict[Tensor, tuple[Tensor, int]] = {}  # the tensor that owns its room, and its column
    uses: list[list[Tensor]] = []  # the owners that each call reads or writes
    for call in recording.calls:
        if call.name == "split":
            owner, column = within[call.operands[0]]
            for part in call.results:
                within[part] = owner, column
                column += part.width
        else:
            tensors = [*call.results, *call.operands]
            uses.append([within.setdefault(tensor, (tensor, 0))[0] for tensor in tensors])
    uses.append([within[tensor][0] for tensor in recording.outputs.values()])

    def shape(owner: Tensor) -> tuple[int, int]:
        rows = recording.needs.max_outputs if owner.rows.selected else recording.needs.max_rows
        return max(rows // owner.rows.merged, 1), _stride(owner)

    last_use = {owner: index for index, owners in enumerate(uses) for owner in owners}
    offsets: dict[Tensor, int] = {}
    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    size = 0
    for index, owners in enumerate(uses):
        for owner in (owner for owner in owners if owner not in offsets):
            rows, stride = shape(owner)
            if free[rows, stride]:
                offsets[owner] = free[rows, stride].pop()
            else:
                offsets[owner], size = size, size + rows * stride
        for owner in dict.fromkeys(owners):
            if last_use[owner] == index:
                free[shape(owner)].append(offsets[owner])
    places = {
        each: native.module.Tensor(offsets[owner] + column, _stride(owner), each.width, *each.rows)
        for each, (owner, column) in within.items()
    }
    return places, size


def _stride(tensor: Tensor) -> int:
    """An odd number of cache lines, so that neighbouring rows fall in different cache sets."""
    return (-(-tensor.width // _CACHE_LINE_FLOATS) | 1) * _CACHE_LINE_FLOATS
