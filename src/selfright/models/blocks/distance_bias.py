"""Attention biases that were learned for buckets of distances, as in T5 and MPNet."""

from __future__ import annotations

import math

import numpy as np

from selfright.models.source import Scope
from selfright.ops.matrices import Floats, Vector


def bucketed_bias(
    weight: Scope, heads: int, buckets: int, max_distance: int, bidirectional: bool
) -> Vector:
    """From [buckets, heads] to an entry for each head and distance, as attention takes them.

    Near distances have a bucket each, and the rest share theirs on a logarithmic scale. Later
    tokens have the upper half of the buckets, if they are seen at all.
    """
    each_way = buckets // 2 if bidirectional else buckets
    near = each_way // 2

    def spread(table: Floats) -> Floats:
        offsets = np.arange(-max_distance, max_distance + 1)
        distances = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
        # Distances such as 16 and 32 lie on an edge, and rounding must not put them below it.
        shares = np.log(np.maximum(distances, near) / near) / math.log(max_distance / near)
        far = near + (shares * (each_way - near) + 1e-9).astype(int)
        chosen = np.where(distances < near, distances, np.minimum(far, each_way - 1))
        if bidirectional:
            chosen += each_way * (offsets > 0)
        return table.reshape(buckets, heads)[chosen].T.ravel()

    return weight.vector(buckets * heads).map(spread, heads * (2 * max_distance + 1))
