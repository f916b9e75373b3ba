"""Nemotron-H, and Nemotron 3: Mamba-2, attention without rope, and MLPs or experts without gates.

A checkpoint's block is half a layer. Here each mixer makes a layer with the MLP after it, if any.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from selfright.models.blocks import MLP, FeedForward, Layer, Mixer, RMSNorm, SelfAttention, load_qkv
from selfright.models.blocks.experts import (
    MixtureOfExperts,
    check_router,
    grouped_router,
    unstacked,
)
from selfright.models.blocks.mamba import Mamba, MambaKeys
from selfright.models.blocks.shard import Shard
from selfright.models.mamba_gguf import NEMOTRON_H
from selfright.models.source import Scope, Source
from selfright.models.transformer import Transformer
from selfright.ops import Attention, Expert, Ops, Tensor
from selfright.ops.matrices import Linear
from selfright.weights.precision import Role, mlp_output_role

_MAMBA_KEYS = MambaKeys(
    heads="mamba_num_heads",
    groups="n_groups",
    state_dim="ssm_state_size",
    taps="conv_kernel",
    conv_bias="use_conv_bias",
    bias="use_bias",
    activation="mamba_hidden_act",
)
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), "M"),
    **dict.fromkeys(("attention", "full_attention"), "*"),
    "mlp": "-",
    "moe": "E",
}
_PATTERN = re.compile(r"([M*][-E]?){1,4096}")


@dataclass(frozen=True)
class _LatentExperts:
    """They are chosen by the whole row, but work on a narrower one."""

    mixture: MixtureOfExperts
    narrow: Linear
    widen: Linear

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        mixture = self.mixture
        scores, latent = ops.linears(x, [mixture.scores, self.narrow])
        y = ops.experts(latent, scores, mixture.router, mixture.experts, mixture.activation)
        if mixture.shared is not None:
            residual = mixture.shared(ops, x, residual)
        return ops.linear(y, self.widen, residual=residual)

    def share(self, shard: Shard) -> _LatentExperts:
        """Each rank widens its own part of the sum."""
        widen = shard.inputs_of(self.widen, range(self.widen.matrix.inputs))
        return replace(self, mixture=self.mixture.share(shard), widen=widen)


class _MixerAlone(Layer):
    """Its second half leaves the stream as it is, so ranks have nothing there to split."""

    feed_forwards = ()


class NemotronH(Transformer):
    architectures = ("NemotronHForCausalLM",)
    model_types = ("nemotron_h",)
    gguf = NEMOTRON_H
    inert_settings = (
        *("rope_theta", "partial_rotary_factor", "*norm_eps"),  # never read
        *("*chunk_size", "moe_shared_expert_overlap"),  # how, and not what
        "rescale_prenorm_residual",  # for initialising
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        settings = self.settings
        self.hidden = settings.size("hidden_size")
        self.eps = settings.number("layer_norm_epsilon", 1e-5)
        self.activation = settings.activation("mlp_hidden_act", "relu2")
        self.mlp_bias = settings.flag("mlp_bias", False)
        self.pattern = self._pattern()
        source.ignored.append("mtp.*")  # predicts further tokens, for drafting

        body = source.root.find("backbone", "model", "", holding="norm_f.weight")
        # Several releases of transformers 5 saved it under the second name.
        table = body.find("embeddings", "embedding", holding="weight")
        self.embedding = self.load_embedding(table, self.hidden)
        starts = (index for index, kind in enumerate(self.pattern) if kind in "M*")
        self.layers = [self._layer(body / "layers", index) for index in starts]
        self.final_norm = self._norm(body / "norm_f")
        self.head = self.load_head(source.root / "lm_head", self.embedding)

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self.final_norm(ops, x)

    def _pattern(self) -> str:
        """A letter for each block."""
        settings = self.settings
        key, pattern = "hybrid_override_pattern", settings.text("hybrid_override_pattern", "")
        if settings.has("layers_block_type"):
            key = "layers_block_type"
            pattern = "".join(_LETTERS.get(kind, "?") for kind in settings.items(key, str))
        if not _PATTERN.fullmatch(pattern):
            problem = "it must list mamba (M) or attention (*) blocks, each of which may be"
            raise settings.error(key, f"{problem} followed by one mlp (-) or moe (E)")
        if settings.count("num_hidden_layers", len(pattern)) != len(pattern):
            raise settings.error("num_hidden_layers", f"{key} has {len(pattern)} blocks")
        return pattern

    def _norm(self, scope: Scope) -> RMSNorm:
        return RMSNorm((scope / "weight").vector(self.hidden), self.eps)

    def _layer(self, blocks: Scope, index: int) -> Layer:
        first, second = blocks / index, blocks / (index + 1)
        norm, mixer = self._norm(first / "norm"), self._mixer(first / "mixer", self.pattern[index])
        mlp: FeedForward
        match self.pattern[index + 1 : index + 2]:
            case "E":
                mlp = self._experts(second / "mixer")
            case "-":
                role = mlp_output_role(index, len(self.pattern))
                mlp = self._mlp(second / "mixer", "intermediate_size", role)
            case _:
                return _MixerAlone(norm, mixer, lambda ops, x: x, lambda ops, x, residual: x)
        return Layer(norm, mixer, self._norm(second / "norm"), mlp)

    def _mixer(self, scope: Scope, kind: str) -> Mixer:
        settings = self.settings
        if kind == "M":
            return Mamba(scope, settings, _MAMBA_KEYS, settings.size("mamba_head_dim"), self.eps)
        settings.only("attention_bias", False)
        settings.only("sliding_window")
        heads = settings.count("num_attention_heads")
        kv_heads = settings.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise settings.error("num_key_value_heads", f"it must divide the {heads} heads")
        size = settings.size("head_dim", settings.size("attention_head_dim", 128))
        return SelfAttention(
            Attention(heads, kv_heads, size, size**-0.5),
            load_qkv(scope, self.hidden, heads * size, kv_heads * size, bias=False),
            (scope / "o_proj").linear(self.hidden, heads * size),
        )

    def _mlp(self, scope: Scope, width_key: str, role: Role = "projection") -> MLP:
        inner = self.settings.size(width_key)
        up = (scope / "up_proj").linear(inner, self.hidden, self.mlp_bias)
        down = (scope / "down_proj").linear(self.hidden, inner, self.mlp_bias, role)
        return MLP(up, down, self.activation)

    def _experts(self, scope: Scope) -> FeedForward:
        settings, hidden = self.settings, self.hidden
        settings.only("n_shared_experts", 1)
        count, latent = (
            settings.count("n_routed_experts"),
            settings.optional_size("moe_latent_size"),
        )
        router = grouped_router(scope, settings, settings.number("routed_scaling_factor", 1.0))
        check_router(router, count, settings)
        inner = settings.size("moe_intermediate_size")
        ups = _projections(scope / "experts", "up_proj", count, inner, latent or hidden)
        downs = _projections(scope / "experts", "down_proj", count, latent or hidden, inner)
        mixture = MixtureOfExperts(
            (scope / "gate").linear(count, hidden, role="router"),
            router,
            [Expert(None, up, down) for up, down in zip(ups, downs, strict=True)],
            self.activation,
            self._mlp(scope / "shared_experts", "moe_shared_expert_intermediate_size"),
        )
        if latent is None:
            return mixture
        narrow = (scope / "fc1_latent_proj").linear(latent, hidden, self.mlp_bias, "values")
        widen = (scope / "fc2_latent_proj").linear(hidden, latent, self.mlp_bias, "values")
        return _LatentExperts(mixture, narrow, widen)


def _projections(experts: Scope, name: str, count: int, outputs: int, inputs: int) -> list[Linear]:
    """One of each expert, whether they are stored stacked or one by one."""
    if not (experts / name).exists():
        return [(experts / index / name).linear(outputs, inputs) for index in range(count)]
    return unstacked(experts / name, count, outputs, inputs)
