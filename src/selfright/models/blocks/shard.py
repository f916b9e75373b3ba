"""Which part of a model one rank holds."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from selfright.ops.matrices import Linear
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError


class IndivisibleError(Exception):
    """Its message ends the sentence "This size does not divide ..."."""


@dataclass(frozen=True)
class Shard:
    """A stage holds consecutive layers, and each of its ranks a part of every layer."""

    tensor_rank: int = 0
    tensor_size: int = 1
    stage: int = 0
    stages: int = 1
    expert_parallel: bool = False  # ranks hold whole experts, not a part of each

    @classmethod
    def of(cls, config: EngineConfig, rank: int) -> Shard:
        size = config.tensor_parallel_size
        stage, tensor_rank = divmod(rank, size)
        stages = config.pipeline_parallel_size
        return cls(tensor_rank, size, stage, stages, config.enable_expert_parallel and size > 1)

    @property
    def is_whole(self) -> bool:
        return self.tensor_size == self.stages == 1

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def leads(self) -> bool:
        """Whether this rank is the worker: the one that schedules and samples."""
        return self.is_last_stage and self.tensor_rank == 0

    @property
    def label(self) -> str:
        """Differs between any two shards that hold different weights."""
        experts = ", whole experts" if self.expert_parallel else ""
        return (
            f"stage {self.stage + 1} of {self.stages}, "
            f"part {self.tensor_rank + 1} of {self.tensor_size}{experts}"
        )

    def part(self, count: int, what: str) -> range:
        """This rank's equal share of `count` things."""
        each, left = divmod(count, self.tensor_size)
        if left:
            raise IndivisibleError(f"the model's {count} {what}")
        return range(each * self.tensor_rank, each * (self.tensor_rank + 1))

    def shared_part(self, count: int, what: str) -> range:
        """As `part`, but where ranks outnumber the things, several hold a copy of the same one."""
        if self.tensor_size % count:
            return self.part(count, what)
        index = self.tensor_rank // (self.tensor_size // count)
        return range(index, index + 1)

    def inputs_of(self, layer: Linear, part: range, width: int = 1) -> Linear:
        """The columns that read `part`. The ranks' results add up, so only one adds the bias."""
        matrix = layer.matrix.columns(part.start * width, part.stop * width)
        return Linear(matrix, layer.bias if self.tensor_rank == 0 else None)


def even_parts(count: int, parts: int) -> list[range]:
    """Consecutive, and as nearly equal as they can be."""
    return [range(*ends) for ends in pairwise(count * at // parts for at in range(parts + 1))]


def cannot_split(reason: str) -> ConfigError:
    return ConfigError(
        f"This model cannot be split over ranks: {reason}. "
        "Use --data-parallel-size in place of tensor or pipeline parallelism."
    )
