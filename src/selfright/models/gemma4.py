"""Gemma 4's language model: dense, with experts, or with per-layer embeddings and shared keys."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

from selfright.models import gemma4_blocks as blocks
from selfright.models.blocks import FeedForward, GatedMLP, Handover, Layer, Mixer, RMSNorm
from selfright.models.blocks.experts import check_router, load_experts
from selfright.models.blocks.rope import RopeSettings
from selfright.models.gemma4_gguf import GEMMA4
from selfright.models.llama import Llama
from selfright.models.source import Scope, Source
from selfright.models.vision.gemma4 import Gemma4Tower
from selfright.models.vision.tower import see_whole_images
from selfright.ops import Attention, Ops, Rope, Router, Tensor
from selfright.weights.precision import mlp_output_role


class Gemma4(Llama):
    architectures = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    model_types = ("gemma4", "gemma4_text")
    gguf = GEMMA4
    defaults: ClassVar = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            }
        },
    }
    # Each is read where another key gives it a use.
    inert_settings = ("*_per_layer_input", "*global_*", "use_double_wide_mlp")
    body_names = ("model.language_model", "model", "language_model", "")
    activation_key = "hidden_activation"

    def __init__(self, source: Source) -> None:
        self._vectors = Handover()
        self._latest: dict[Attention, Handover] = {}
        self._ropes: dict[Attention, Rope] = {}
        super().__init__(source)
        self.cap_logits()
        self.settings.only("use_bidirectional_attention", "vision")
        self.load_tower()
        self.per_layer_embedding = None
        if width := self.per_layer_width:
            self.settings.only("vocab_size_per_layer_input", self.vocab_size)
            body, total = self.body, self.depth * width
            self.per_layer_embedding = blocks.PerLayerEmbedding(
                (body / "embed_tokens_per_layer.weight").matrix(
                    self.vocab_size, total, "vocabulary"
                ),
                (body / "per_layer_model_projection").linear(total, self.hidden, role="values"),
                self.norm(body / "per_layer_projection_norm", width),
                self._vectors,
            )

    def load_tower(self) -> None:
        self.source.ignored.extend(["*audio_tower.*", "*embed_audio.*"])
        self.vision = Gemma4Tower.load(self.source, self.hidden)
        if self.vision and self.vision.geometry.whole:
            see_whole_images(self, lambda index: self.window(index) is not None)

    @cached_property
    def per_layer_width(self) -> int:
        return self.settings.count("hidden_size_per_layer_input", 0, least=0)

    @cached_property
    def first_reader(self) -> int:
        """From this layer on, each reads an earlier one's keys and values."""
        return self.depth - self.settings.count("num_kv_shared_layers", 0, least=0)

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding, self.hidden**0.5)
        if self.per_layer_embedding:
            self.per_layer_embedding(ops, x)
        return x

    def layer(self, scope: Scope, index: int) -> Layer:
        hidden, per_layer_input = self.hidden, None
        if width := self.per_layer_width:
            per_layer_input = blocks.PerLayerInput(
                self._vectors,
                index,
                (scope / "per_layer_input_gate").linear(width, hidden, role="values"),
                self.activation,
                (scope / "per_layer_projection").linear(hidden, width, role="values"),
                self.norm(scope / "post_per_layer_input_norm", hidden),
            )
        parts = vars(self.sandwich_layer(scope, index))
        parts |= {"per_layer_input": per_layer_input, "scalar": (scope / "layer_scalar").vector(1)}
        parts["only_reads"] = index >= self.first_reader
        if not self.settings.flag("enable_moe_block", False):
            return blocks.ScaledLayer(**parts)
        return blocks.SparseLayer(
            **parts,
            experts=self.experts(scope),
            after_dense=self.norm(scope / "post_feedforward_layernorm_1", hidden),
            after_experts=self.norm(scope / "post_feedforward_layernorm_2", hidden),
        )

    def window(self, index: int) -> int | None:
        slides = self.layer_is(index, "sliding_attention", default=(index + 1) % 6 > 0)
        # transformers makes the last layer a full one, whatever the config says.
        return self.settings.size("sliding_window") if slides and index < self.depth - 1 else None

    def keys_are_values(self, index: int) -> bool:
        return self.settings.flag("attention_k_eq_v", False) and self.window(index) is None

    def attention_spec(self, index: int) -> Attention:
        stated, window = self.settings, self.window(index)
        width, kv_heads, heads_key = self.head_dim, self.kv_heads, "num_key_value_heads"
        if stated.has("per_layer_config"):  # transformers saves the published keys in this form
            layers = stated.section("per_layer_config")
            name = next((key for key in layers.values if key.zfill(9) == f"{index:09}"), "")
            stated = layers.section(name)
            stated.only_keys("head_dim", heads_key)
            width, kv_heads = stated.size("head_dim", width), stated.count(heads_key, kv_heads)
        elif window is None:
            width, heads_key = stated.size("global_head_dim", 512), "num_global_key_value_heads"
            kv_heads = (
                stated.count(heads_key, kv_heads) if self.keys_are_values(index) else kv_heads
            )
        if self.heads % kv_heads:
            raise stated.error(heads_key, f"it must divide the {self.heads} heads")
        return Attention(self.heads, kv_heads, width, 1.0, window)

    def rope_of(self, index: int) -> Rope:
        spec, settings = self.attention_spec(index), self.settings
        if spec not in self._ropes:
            rope = RopeSettings.of_windows(settings, 1e4) if spec.window else RopeSettings(settings)
            self._ropes[spec] = rope.build(spec.head_dim, self.source.max_model_len)
        return self._ropes[spec]

    def mixer(self, layer: Scope, index: int) -> Mixer:
        scope, spec, hidden = layer / "self_attn", self.attention_spec(index), self.hidden
        bias, width = self.settings.flag("attention_bias", False), spec.head_dim
        queries, keys = spec.heads * width, spec.kv_heads * width
        qkv = [(scope / "q_proj").linear(queries, hidden, bias)]
        norms = [self.norm(scope / "q_norm", width)]
        if index < self.first_reader:
            if self.keys_are_values(index):
                qkv.append((scope / "k_proj").linear(keys, hidden, bias, role="values"))
            else:
                qkv.append((scope / "k_proj").linear(keys, hidden, bias))
                qkv.append((scope / "v_proj").linear(keys, hidden, bias, role="values"))
            norms.append(self.norm(scope / "k_norm", width))
            norms.append(RMSNorm.unweighted(scope / "v_norm", width, self.eps))
            self._latest.setdefault(spec, Handover())
        elif spec in self._latest:
            self.source.ignored.append(f"{scope.name}.[kv]_*")
        else:
            problem = f"layer {index} has no earlier layer of its kind whose keys it could read"
            raise self.settings.error("num_kv_shared_layers", problem)
        output = (scope / "o_proj").linear(hidden, queries, bias)
        latest = self._latest[spec] if self.first_reader < self.depth else None
        rope = self.rope_of(index)
        return blocks.SharingAttention(spec, qkv, output, rope, norms=(*norms,), latest=latest)

    def mlp(self, scope: Scope, index: int) -> FeedForward:
        doubled = index >= self.first_reader and self.settings.flag("use_double_wide_mlp", False)
        inner = self.settings.size("intermediate_size") * (2 if doubled else 1)
        role = mlp_output_role(index, self.depth)
        return GatedMLP.load(scope, self.hidden, inner, self.activation, down_role=role)

    def experts(self, layer: Scope) -> FeedForward:
        settings, hidden = self.settings, self.hidden
        count, router = settings.count("num_experts"), Router(settings.count("top_k_experts"))
        check_router(router, count, settings, "top_k_experts")
        # Some quantisers store them under vLLM's name.
        experts = layer.find("experts", "moe.experts", holding="0.down_proj.weight")
        return blocks.NormedExperts(
            (layer / "router.proj").linear(count, hidden, role="router"),
            router,
            load_experts(experts, count, hidden, settings.size("moe_intermediate_size")),
            self.activation,
            router_norm=RMSNorm((layer / "router.scale").vector(hidden), self.eps).times(
                hidden**-0.5
            ),
            norm=self.norm(layer / "pre_feedforward_layernorm_2", hidden),
            factors=(layer / "router.per_expert_scale").vector(count),
        )


class Gemma4Unified(Gemma4):
    """The 12B model, which has no towers before its language model."""

    architectures = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
    model_types = ("gemma4_unified", "gemma4_unified_text")
    defaults: ClassVar = {
        **Gemma4.defaults,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
    }

    def load_tower(self) -> None:
        self.source.ignored.extend(["*embed_vision.*", "*embed_audio.*", "*vision_embedder.*"])
