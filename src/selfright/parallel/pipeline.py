"""Pipeline parallelism: each stage runs a consecutive part of the recorded forward pass.

The pass is cut where each stage's first layer begins. Every tensor that is made before a cut and
used after it is sent across. That is usually just the residual stream.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, cast

from selfright.models.blocks import Layer
from selfright.models.blocks.shard import Shard, cannot_split, even_parts
from selfright.models.interface import Outputs
from selfright.ops import Forward, Ops, Tensor, record
from selfright.ops.recording import TOKENS, Call, Recording
from selfright.protocol.errors import ConfigError


class Stage:
    """A forward pass must run `layers` in place of the model's own, so that the cuts are found."""

    def __init__(self, layers: Sequence[Layer], shard: Shard) -> None:
        if shard.stages > len(layers):
            raise ConfigError(
                f"--pipeline-parallel-size {shard.stages} is more than the model's {len(layers)} "
                f"layers. Any size from 1 to {len(layers)} works."
            )
        self._shard = shard
        self._cuts: list[int] = []
        self.layers = list(layers)
        for part in even_parts(len(layers), shard.stages)[1:]:
            self.layers[part.start] = cast(Layer, _FirstLayer(layers[part.start], self._cuts))

    def run(self, forward: Forward, ops: Ops) -> Outputs:
        shard = self._shard
        self._cuts.clear()
        whole = record(forward)
        if len(self._cuts) < shard.stages - 1:
            raise cannot_split("its forward pass does not call the mix method of each layer")
        cuts = [0, *self._cuts[: shard.stages - 1], len(whole.calls)]
        start, stop = cuts[shard.stage : shard.stage + 2]
        own = [call for call in whole.calls[start:stop] if not _reads_only_the_batch(call)]
        used = {tensor for call in own for tensor in call.operands} | {*whole.outputs.values()}
        local = [c for c in whole.calls if _reads_only_the_batch(c) and used & {*c.results}]

        received = {tensor: ops.receive(tensor.width) for tensor in _crossing(whole, start)}
        values = replay(ops, local + own, received)
        if shard.is_last_stage:
            return {name: values[tensor] for name, tensor in whole.outputs.items()}
        return [ops.send(values[tensor]) for tensor in _crossing(whole, stop)][-1]


class _FirstLayer:
    """A stage's first layer, which notes how many calls came before it."""

    def __init__(self, layer: Layer, cuts: list[int]) -> None:
        self._layer = layer
        self._cuts = cuts

    def mix(self, ops: Ops, *args: Any, **kwargs: Any) -> Tensor:
        self._cuts.append(len(ops.recording.calls))
        return self._layer.mix(ops, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def replay(ops: Ops, calls: Iterable[Call], values: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Makes another recording's calls again. `values` maps its tensors to the new ones."""
    for call in calls:
        arguments = {
            name: values.get(value, value) if isinstance(value, Tensor) else value
            for name, value in call.arguments.items()
        }
        result = getattr(ops, call.name)(**arguments)
        values.update(
            zip(call.results, result if isinstance(result, list) else [result], strict=True)
        )
    return values


def _reads_only_the_batch(call: Call) -> bool:
    """Such as rope's angles. Every rank has the batch, so each stage works these out itself."""
    return not call.operands and not any(call.weights())


def _crossing(whole: Recording, cut: int) -> list[Tensor]:
    """In the order in which they are made, so both sides of the cut agree."""
    used = {tensor for call in whole.calls[cut:] for tensor in call.operands}
    used.update(whole.outputs.values())
    before = (call for call in whole.calls[:cut] if not _reads_only_the_batch(call))
    crossing = [tensor for call in before for tensor in call.results if tensor in used]
    if any(tensor.rows != TOKENS for tensor in crossing):
        raise cannot_split("its forward pass selects or merges rows before the last stage")
    return crossing
