"""The mixture-of-experts block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from selfright.models.blocks import FeedForward, GatedMLP
from selfright.models.blocks.shard import Shard
from selfright.models.settings import Settings
from selfright.models.source import Scope, split_outputs
from selfright.ops import Activation, Clamp, Expert, Ops, Router, Tensor
from selfright.ops.matrices import Linear


class SharedExpert(FeedForward, Protocol):
    def share(self, shard: Shard) -> SharedExpert: ...


@dataclass(frozen=True)
class MixtureOfExperts:
    scores: Linear
    router: Router
    experts: Sequence[Expert | None]
    activation: Activation
    shared: SharedExpert | None = None  # every token goes through it, beside those it is routed to
    clamp: Clamp | None = None

    @classmethod
    def load(
        cls,
        scope: Scope,
        settings: Settings,
        count: int,
        router: Router,
        activation: Activation,
        shared: SharedExpert | None = None,
        width_key: str = "moe_intermediate_size",
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> MixtureOfExperts:
        check_router(router, count, settings)
        hidden, inner = settings.size("hidden_size"), settings.size(width_key)
        scores = (scope / "gate").linear(count, hidden, role="router")
        experts = _load_experts(scope / "experts", count, hidden, inner, names)
        return cls(scores, router, experts, activation, shared)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        scores = ops.linear(x, self.scores)
        y = ops.experts(x, scores, self.router, self.experts, self.activation, self.clamp)
        if self.shared is not None:
            residual = self.shared(ops, x, residual)
        return y if residual is None else ops.add(y, residual)

    def share(self, shard: Shard) -> MixtureOfExperts:
        """Every rank routes every token, from the same input, so all choose the same experts."""
        if shard.expert_parallel:
            held = shard.part(len(self.experts), "experts")
            experts = [each if at in held else None for at, each in enumerate(self.experts)]
        else:
            experts = [each and self._share_of(each, shard) for each in self.experts]
        return replace(self, experts=experts, shared=self.shared and self.shared.share(shard))

    def _share_of(self, expert: Expert, shard: Shard) -> Expert:
        part = GatedMLP(expert.gate, expert.up, expert.down, self.activation).share(shard)
        return Expert(part.gate, part.up, part.down)


def check_router(router: Router, count: int, settings: Settings) -> None:
    eligible = count // router.groups * router.top_groups
    if router.top_k > eligible:
        raise settings.error("num_experts_per_tok", f"only {eligible} experts can be chosen")


def _load_experts(
    scope: Scope, count: int, hidden: int, inner: int, names: tuple[str, str, str]
) -> list[Expert]:
    if not (scope / "gate_up_proj").exists():
        gate, up, down = names
        return [
            Expert(
                (scope / index / gate).linear(inner, hidden),
                (scope / index / up).linear(inner, hidden),
                (scope / index / down).linear(hidden, inner),
            )
            for index in range(count)
        ]
    # Stacked, as [experts, 2 * inner, hidden] and [experts, hidden, inner].
    gate_up = Linear((scope / "gate_up_proj").matrix(count * 2 * inner, hidden))
    downs = Linear((scope / "down_proj").matrix(count * hidden, inner))
    halves = split_outputs(gate_up, *[inner] * (2 * count))
    return list(map(Expert, halves[::2], halves[1::2], split_outputs(downs, *[hidden] * count)))
