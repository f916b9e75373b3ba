"""DeepSeek V3.2 and GLM-5: latent attention over only the tokens that a small indexer selects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from selfright.models.blocks import Handover, LayerNorm, Mixer
from selfright.models.blocks.shard import Shard, cannot_split
from selfright.models.deepseek_gguf import DEEPSEEK_V32, GLM_MOE_DSA
from selfright.models.deepseek_v3 import DeepseekV3, LatentAttention
from selfright.models.source import Scope, Source
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Linear

_KEY_EPS = 1e-6


@dataclass(frozen=True)
class _Indexer:
    """The constant factors of its scores are left out, since they change no token's rank."""

    queries: Linear
    key: Linear
    key_norm: LayerNorm
    weights: Linear  # of each head's score
    interleaved: bool
    count: int

    def __call__(self, ops: Ops, x: Tensor, query: Tensor, angles: Tensor) -> Tensor:
        key, weights = ops.linears(x, [self.key, self.weights])
        q, k = (
            ops.rope(each, angles, key.width, self.interleaved)
            for each in (ops.linear(query, self.queries), self.key_norm(ops, key))
        )
        return ops.select_for_attention(q, k, weights, self.count)


class _SparseAttention(LatentAttention):
    """With no indexer of its own, it sees the tokens that the last one selected."""

    def __init__(self, scope: Scope, model: DeepseekV32, indexer: _Indexer | None) -> None:
        super().__init__(scope, model)
        self.indexer = indexer
        self.selected = model.selected

    def select(self, ops: Ops, x: Tensor, query: Tensor, angles: Tensor) -> Tensor:
        if self.indexer:
            self.selected.put(self.indexer(ops, x, query, angles))
        return self.selected.get()[0]

    def share(self, shard: Shard) -> _SparseAttention:
        """Every rank runs the whole indexer on the same input, so all select the same tokens."""
        if not self.indexer and self.output.matrix.input_order:
            raise cannot_split("its layers share an indexer, and its weights are in act-order")
        part = super().share(shard)
        part.selected = self.selected.share(shard)
        return part


class DeepseekV32(DeepseekV3):
    architectures: ClassVar[Sequence[str]] = ("DeepseekV32ForCausalLM",)
    model_types: ClassVar[Sequence[str]] = ("deepseek_v32",)
    gguf = DEEPSEEK_V32

    def __init__(self, source: Source) -> None:
        self.selected = Handover()
        super().__init__(source)
        kinds = self.settings.items("layer_types", str, [])
        if {*kinds} - {"indexed_attention", "deepseek_sparse_attention"}:
            raise self.settings.error("layer_types", "each layer must be indexed_attention")

    def mixer(self, layer: Scope, index: int) -> Mixer:
        scope = layer / "self_attn"
        return _SparseAttention(scope, self, self.indexer(scope / "indexer", index))

    def indexer(self, scope: Scope, index: int) -> _Indexer | None:
        settings = self.settings
        heads, width = settings.count("index_n_heads"), settings.size("index_head_dim")
        if width < (turned := settings.size("qk_rope_head_dim")):
            raise settings.error("index_head_dim", f"rope turns {turned} of its columns")
        return _Indexer(
            (scope / "wq_b").linear(heads * width, settings.size("q_lora_rank")),
            (scope / "wk").linear(width, self.hidden, role="values"),
            LayerNorm(scope / "k_norm", width, _KEY_EPS),
            (scope / "weights_proj").linear(heads, self.hidden, role="router"),
            settings.flag("indexer_rope_interleave", False),
            min(settings.size("index_topk"), self.source.max_model_len),
        )


class GlmMoeDsa(DeepseekV32):
    architectures = ("GlmMoeDsaForCausalLM",)
    model_types = ("glm_moe_dsa",)
    gguf = GLM_MOE_DSA
    defaults: ClassVar = {"indexer_rope_interleave": True, "rms_norm_eps": 1e-5}

    def indexer(self, scope: Scope, index: int) -> _Indexer | None:
        if self._has_indexer(index):
            return super().indexer(scope, index)
        self.source.ignored.append(f"{scope.name}.*")
        return None

    def _has_indexer(self, index: int) -> bool:
        """A list of layers overrules a pattern, and that a period."""
        settings, key = self.settings, "index_skip_topk_offset"
        period, offset = settings.count("index_topk_freq", 1), settings.count(key, 2, least=0)
        kinds = ["S" if max(at - offset + 1, 0) % period else "F" for at in range(self.depth)]
        for key_of_list in filter(settings.has, ("index_topk_pattern", "indexer_types")):
            key, stated = key_of_list, settings.values[key_of_list]
            kinds = [*stated] if isinstance(stated, str) else settings.items(key, str)
        if len(kinds) < self.depth or kinds[index] not in ("F", "full", "S", "shared"):
            raise settings.error(key, f"each of the {self.depth} layers must be full or shared")
        if kinds[0] not in ("F", "full"):
            raise settings.error(key, "the first layer has no indexer before it to share")
        return kinds[index] in ("F", "full")
