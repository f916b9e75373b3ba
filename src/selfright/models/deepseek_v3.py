"""DeepSeek V3 and Kimi K2: latent attention, and experts that are routed by group."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np

from selfright.models.blocks import Angles, FeedForward, Layer, Mixer, RMSNorm
from selfright.models.blocks.experts import grouped_mixture
from selfright.models.blocks.rope import RopeSettings, yarn_gain
from selfright.models.blocks.shard import Shard
from selfright.models.deepseek_gguf import DEEPSEEK_V3
from selfright.models.llama import Llama
from selfright.models.source import Scope, Source, outputs_of, split_heads, split_outputs
from selfright.ops import Ops, Rope, Tensor
from selfright.ops.matrices import Dense, Matrix, Rows

_LATENT_EPS = 1e-6  # whatever rms_norm_eps says, as in the authors' code
_Attention = TypeVar("_Attention", bound="LatentAttention")


class LatentAttention:
    """Only the latent row is cached, and it is never expanded into keys and values.

    Each head's key projection is applied to its query instead, and its value projection to its
    result. That is one form for prefill and decode, so both give the same bits.
    """

    def __init__(self, scope: Scope, model: DeepseekV3) -> None:
        settings, hidden, heads = model.settings, model.hidden, model.heads
        rank = settings.size("kv_lora_rank")
        plain = settings.size("qk_nope_head_dim")
        self.rotary = settings.size("qk_rope_head_dim")
        values = settings.size("v_head_dim")
        bias = settings.flag("attention_bias", False)
        self.rope = model.rope
        self.interleaved = settings.flag("rope_interleave", True)
        self.scale = (plain + self.rotary) ** -0.5 * model.attention_gain

        compress = (scope / "kv_a_proj_with_mqa").linear(rank + self.rotary, hidden, bias, "values")
        self.inputs = split_outputs(compress, rank, self.rotary)
        self.latent_norm = RMSNorm((scope / "kv_a_layernorm.weight").vector(rank), _LATENT_EPS)

        queries = heads * (plain + self.rotary)
        self.query_norm = None
        if q_rank := settings.optional_size("q_lora_rank"):
            self.inputs.append((scope / "q_a_proj").linear(q_rank, hidden, bias))
            self.query_norm = RMSNorm((scope / "q_a_layernorm.weight").vector(q_rank), _LATENT_EPS)
            query = (scope / "q_b_proj").linear(queries, q_rank)
        else:
            query = (scope / "q_proj").linear(queries, hidden)
        self.queries = split_heads(query, plain, self.rotary)

        expand = (
            (scope / "kv_b_proj").linear(heads * (plain + values), rank, role="absorbed").matrix
        )
        expand = _as_dense(expand, exact=model.source.config.dtype == "float32")
        starts = range(0, expand.outputs, plain + values)
        self.into_latent = [_transposed(expand.slice(at, at + plain)) for at in starts]
        self.out_of_latent = [expand.slice(at + plain, at + plain + values) for at in starts]
        self.output = (scope / "o_proj").linear(hidden, heads * values, bias)

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        latent, k_rope, *compressed_query = ops.linears(x, self.inputs)
        query = x if self.query_norm is None else self.query_norm(ops, compressed_query[0])
        q_plain, q_rope = ops.linears(query, self.queries)
        mixed = ops.latent_attention(
            ops.head_linear(q_plain, self.into_latent),
            ops.rope(q_rope, angles[self.rope], self.rotary, self.interleaved),
            self.latent_norm(ops, latent),
            ops.rope(k_rope, angles[self.rope], self.rotary, self.interleaved),
            self.scale,
            self.select(ops, x, query, angles[self.rope]),
        )
        values = ops.head_linear(mixed, self.out_of_latent)
        return ops.linear(values, self.output, residual=residual)

    def select(self, ops: Ops, x: Tensor, query: Tensor, angles: Tensor) -> Tensor | None:
        """The tokens that each row sees, if not all. `query` is what its heads are made from."""
        return None

    def share(self: _Attention, shard: Shard) -> _Attention:
        """Every head reads the latent row, so every rank computes and caches all of it."""
        count = len(self.into_latent)
        heads = shard.part(count, "attention heads")
        part = copy.copy(self)
        part.queries = [outputs_of(q, heads, q.matrix.outputs // count) for q in self.queries]
        part.into_latent = self.into_latent[heads.start : heads.stop]
        part.out_of_latent = self.out_of_latent[heads.start : heads.stop]
        part.output = shard.inputs_of(self.output, heads, self.output.matrix.inputs // count)
        return part


def _as_dense(matrix: Matrix, exact: bool) -> Matrix:
    """Scales run along a matrix's inputs, so it must be decoded before it can be transposed."""
    if isinstance(matrix.format, Dense):
        return matrix
    dense = Dense("float32" if exact else "float16")

    def read(start: int, stop: int) -> Rows:
        return Rows(matrix.decode(start, stop).astype(dense.dtype))

    return replace(matrix, format=dense, read=read, input_order=None)


def _transposed(matrix: Matrix) -> Matrix:
    def read(start: int, stop: int) -> Rows:
        return Rows(np.ascontiguousarray(matrix.read(0, matrix.outputs).values.T[start:stop]))

    name = f"{matrix.name}.T"
    return replace(matrix, name=name, outputs=matrix.inputs, inputs=matrix.outputs, read=read)


class DeepseekV3(Llama):
    architectures: ClassVar[Sequence[str]] = ("DeepseekV3ForCausalLM",)
    model_types: ClassVar[Sequence[str]] = ("deepseek_v3",)
    gguf = DEEPSEEK_V3

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("moe_layer_freq", 1)
        self.load_drafting_layers()

    @cached_property
    def rope(self) -> Rope:
        rotary = self.settings.size("qk_rope_head_dim")
        return RopeSettings(self.settings).build(rotary, self.source.max_model_len)

    @cached_property
    def attention_gain(self) -> float:
        """YaRN's gain, which here covers the columns that rope leaves alone as well."""
        rope = RopeSettings(self.settings)
        if rope.kind == "default" or not rope.parameters.values.get("mscale_all_dim"):
            return 1.0
        return yarn_gain(rope.factor, rope.parameters.number("mscale_all_dim")) ** 2

    def mixer(self, layer: Scope, index: int) -> Mixer:
        return LatentAttention(layer / "self_attn", self)

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        settings = self.settings
        if not self.is_sparse(index, index >= settings.count("first_k_dense_replace", 3, least=0)):
            return super().mlp(scope, index)
        scale = settings.number("routed_scaling_factor")
        return grouped_mixture(scope, settings, scale, self.activation)


class KimiK25(DeepseekV3):
    """Kimi K2.5's language model."""

    # As it is published, and as transformers saves it.
    architectures = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
    model_types = ("kimi_k25",)
    body_names = ("language_model.model", "model.language_model", "language_model")
    head_names = ("language_model.lm_head", "lm_head")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        source.ignored.extend(["*vision_tower.*", "*mm_projector.*"])

    def layer(self, scope: Scope, index: int) -> Layer:
        """transformers saves the layers under the name that the vision tower's have."""
        layers = self.body.find("layers", "blocks", holding="0.input_layernorm.weight")
        return super().layer(layers / index, index)
