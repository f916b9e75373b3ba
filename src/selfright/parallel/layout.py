"""Where a rank stands in its group. Ranks are numbered stage by stage."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    rank: int
    tensor_size: int
    stages: int

    @property
    def world(self) -> int:
        return self.tensor_size * self.stages

    @property
    def leader(self) -> int:
        """The rank that ends with the logits, and so schedules and samples."""
        return self.world - self.tensor_size

    @property
    def followers(self) -> list[int]:
        return [rank for rank in range(self.world) if rank != self.leader]

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def stage_ranks(self) -> range:
        return range(self.stage * self.tensor_size, (self.stage + 1) * self.tensor_size)

    @property
    def upstream(self) -> int:
        return self.rank - self.tensor_size

    @property
    def downstream(self) -> int:
        return self.rank + self.tensor_size
