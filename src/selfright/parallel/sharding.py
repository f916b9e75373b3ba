"""One rank's share of a model. It runs the family's own forward pass, which knows of no ranks.

Handles are lazy, so the weights that a rank leaves out are never read.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from selfright.models.blocks.shard import Shard, cannot_split
from selfright.models.interface import Model, TokenInput, VisionTower
from selfright.models.pooling.pooler import Pooler
from selfright.models.transformer import Transformer
from selfright.ops import Forward
from selfright.parallel.pipeline import Stage
from selfright.parallel.tensor_parallel import split_layers, with_split_vocabulary


@dataclass(frozen=True)
class _Rank:
    vocab_size: int
    vision: VisionTower | None
    pooler: Pooler | None
    token_inputs: Mapping[str, TokenInput]
    forward: Forward


def shard_model(model: Model, shard: Shard) -> Model:
    if shard.is_whole:
        return model
    if not isinstance(model, Transformer):
        raise cannot_split(f"{type(model).__qualname__} is not a Transformer")
    own = copy.copy(model)
    forward: Forward = own.forward
    if shard.tensor_size > 1:
        own.layers = split_layers(own.layers, shard)
        forward = partial(with_split_vocabulary, own, shard)
    if shard.stages > 1:
        stage = Stage(own.layers, shard)
        own.layers, forward = stage.layers, partial(stage.run, forward)
    vision = model.vision if shard.leads else None
    return _Rank(model.vocab_size, vision, model.pooler, model.token_inputs, forward)
