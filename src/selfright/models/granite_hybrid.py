"""Granite 4: Granite 3's multipliers, with Mamba-2 layers, and experts beside a shared MLP."""

from __future__ import annotations

from selfright.models.blocks import FeedForward, GatedMLP, Mixer
from selfright.models.blocks.experts import MixtureOfExperts, check_router, load_experts, unstacked
from selfright.models.blocks.mamba import Mamba, MambaKeys
from selfright.models.granite import Granite
from selfright.models.mamba_gguf import GRANITE_HYBRID
from selfright.models.source import Scope, Source, split_outputs
from selfright.ops import Expert, Rope, Router
from selfright.weights.precision import mlp_output_role

_MAMBA_KEYS = MambaKeys(
    heads="mamba_n_heads",
    groups="mamba_n_groups",
    state_dim="mamba_d_state",
    taps="mamba_d_conv",
    conv_bias="mamba_conv_bias",
    bias="mamba_proj_bias",
    activation="hidden_act",
)
_ATTENDS = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}


class GraniteMoeHybrid(Granite):
    architectures = ("GraniteMoeHybridForCausalLM",)
    model_types = ("granitemoehybrid",)
    gguf = GRANITE_HYBRID
    # Those of rope and Mamba are stated even if no layer has any.
    inert_settings = ("rope_*", "mamba_*", "time_step_*", "num_experts_per_tok")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("normalization_function", "rmsnorm")
        self.settings.only("position_embedding_type", "rope", "nope")

    def mixer(self, layer: Scope, index: int) -> Mixer:
        settings = self.settings
        kinds = settings.items("layer_types", str, ["mamba"] * self.depth)
        if len(kinds) < self.depth or kinds[index] not in _ATTENDS:
            problem = f"each of the {self.depth} layers must be mamba or attention"
            raise settings.error("layer_types", problem)
        if _ATTENDS[kinds[index]]:
            return super().mixer(layer, index)
        inner = settings.count("mamba_expand", 2) * self.hidden
        head_dim, left = divmod(inner, settings.count(_MAMBA_KEYS.heads))
        if left:
            raise settings.error(_MAMBA_KEYS.heads, f"it must divide the expanded width, {inner}")
        settings.only("mamba_d_head", "auto", head_dim)
        return Mamba(layer / "mamba", settings, _MAMBA_KEYS, head_dim, self.eps)

    def rope_of(self, index: int) -> Rope | None:
        return self.rope if self.settings.text("position_embedding_type", "") == "rope" else None

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings, hidden = self.settings, self.hidden
        scope, inner = scope.parent / "shared_mlp", settings.size("shared_intermediate_size")
        gate, up = split_outputs((scope / "input_linear").linear(2 * inner, hidden), inner, inner)
        role = mlp_output_role(index, self.depth)
        down = (scope / "output_linear").linear(hidden, inner, role=role)
        shared = GatedMLP(gate, up, down, self.activation)
        count = settings.count("num_local_experts", least=0)
        return self._mixture(scope.parent / "block_sparse_moe", count, shared) if count else shared

    def _mixture(self, scope: Scope, count: int, shared: GatedMLP) -> MixtureOfExperts:
        router = Router(self.settings.count("num_experts_per_tok"))
        check_router(router, count, self.settings)
        hidden, inner = self.hidden, self.settings.size("intermediate_size")
        if (scope / "experts.gate_up_proj").exists():  # as transformers holds them
            gate, experts = scope / "router", load_experts(scope / "experts", count, hidden, inner)
        else:
            halves = unstacked(scope / "input_linear.weight", 2 * count, inner, hidden)
            downs = unstacked(scope / "output_linear.weight", count, hidden, inner)
            gate, experts = scope / "router.layer", [*map(Expert, halves[::2], halves[1::2], downs)]
        scores = gate.linear(count, hidden, role="router")
        return MixtureOfExperts(scores, router, experts, self.activation, shared)
