"""The mixture-of-experts block."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

from selfright.models.blocks import FeedForward, GatedMLP
from selfright.models.blocks.shard import Shard
from selfright.models.settings import Settings
from selfright.models.source import Scope, outputs_of, split_outputs
from selfright.ops import Activation, Clamp, Expert, Ops, Router, Tensor
from selfright.ops.matrices import Linear
from selfright.protocol.errors import CheckpointError

_NAMES = ("gate_proj", "up_proj", "down_proj")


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
    weigh_inputs: Literal[True] | None = None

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
        names: tuple[str, str, str] = _NAMES,
    ) -> MixtureOfExperts:
        check_router(router, count, settings)
        hidden, inner = settings.size("hidden_size"), settings.size(width_key)
        scores = (scope / "gate").linear(count, hidden, role="router")
        experts = partial(load_experts, scope / "experts", count, hidden, inner, names)
        try:
            return cls(scores, router, experts(), activation, shared)
        except CheckpointError:  # Qwen3-VL's first checkpoints differ in their shapes alone
            with suppress(CheckpointError):
                return cls(scores, router, experts(transposed=True), activation, shared)
            raise

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        scores = ops.linear(x, self.scores)
        y = ops.experts(
            x,
            scores,
            self.router,
            self.experts,
            self.activation,
            self.clamp,
            weigh_inputs=self.weigh_inputs,
        )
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
        part = shard.part(expert.up.matrix.outputs, "columns in an MLP")
        gate = expert.gate and outputs_of(expert.gate, part)
        return Expert(gate, outputs_of(expert.up, part), shard.inputs_of(expert.down, part))


def grouped_router(scope: Scope, settings: Settings, scale: float) -> Router:
    """DeepSeek V3's: sigmoid scores, a bias that only steers the choice, and groups of experts."""
    settings.only("scoring_func", "sigmoid")
    settings.only("topk_method", "noaux_tc")
    count, groups = settings.count("n_routed_experts"), settings.count("n_group", 1)
    if count % groups or (groups > 1 and count < 2 * groups):
        raise settings.error("n_group", f"{count} experts must make equal groups of 2 or more")
    top_groups = settings.count("topk_group", 1)
    if top_groups > groups:
        raise settings.error("topk_group", f"there are only {groups} groups")
    return Router(
        settings.count("num_experts_per_tok"),
        scoring="sigmoid",
        normalize=settings.flag("norm_topk_prob", True),
        scale=scale,
        bias=(scope / "gate.e_score_correction_bias").vector(count),
        groups=groups,
        top_groups=top_groups,
    )


def grouped_mixture(
    scope: Scope, settings: Settings, scale: float, activation: Activation
) -> MixtureOfExperts:
    """Under DeepSeek V3's names, with any shared experts joined into one."""
    router, shared = grouped_router(scope, settings, scale), None
    if sharing := settings.count("n_shared_experts", 0, least=0):
        hidden, inner = settings.size("hidden_size"), settings.size("moe_intermediate_size")
        shared = GatedMLP.load(scope / "shared_experts", hidden, sharing * inner, activation)
    count = settings.count("n_routed_experts")
    return MixtureOfExperts.load(scope, settings, count, router, activation, shared)


def check_router(
    router: Router, count: int, settings: Settings, key: str = "num_experts_per_tok"
) -> None:
    eligible = count // router.groups * router.top_groups
    if router.top_k > eligible:
        raise settings.error(key, f"only {eligible} experts can be chosen")


def load_experts(
    scope: Scope,
    count: int,
    hidden: int,
    inner: int,
    names: tuple[str, str, str] = _NAMES,
    transposed: bool = False,
) -> list[Expert]:
    if not (scope / "gate_up_proj").exists():
        (gate, up, down), linear = names, scope.checkpoint.linear
        return [
            Expert(
                linear(f"{scope.name}.{index}.{gate}", inner, hidden),
                linear(f"{scope.name}.{index}.{up}", inner, hidden),
                linear(f"{scope.name}.{index}.{down}", hidden, inner),
            )
            for index in range(count)
        ]
    # Stacked, as [experts, 2 * inner, hidden] and [experts, hidden, inner], or each transposed.
    halves = unstacked(scope / "gate_up_proj", 2 * count, inner, hidden, transposed)
    downs = unstacked(scope / "down_proj", count, hidden, inner, transposed)
    return list(map(Expert, halves[::2], halves[1::2], downs))


def unstacked(
    tensor: Scope, count: int, outputs: int, inputs: int, transposed: bool = False
) -> list[Linear]:
    """The projections that one tensor holds, one after another."""
    stack = tensor.checkpoint.matrix(tensor.name, count * outputs, inputs, transposed)
    return split_outputs(Linear(stack), *[outputs] * count)
