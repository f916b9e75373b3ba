"""Nomic's and GTE's encoders: BERT with rope in place of learned positions, and gated MLPs."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

from selfright.models.bert import Bert, Names
from selfright.models.blocks import FeedForward, GatedMLP, SelfAttention, split_qkv
from selfright.models.blocks.rope import RopeSettings
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source, split_outputs
from selfright.ops import Rope


class _RotaryBert(Bert):
    """The name `query` is that of queries, keys and values together."""

    position_kind = "rope"
    attention_bias: ClassVar[bool]

    def attention(self, layer: Scope) -> SelfAttention:
        hidden, bias = self.hidden, self.attention_bias
        qkv = (layer / self.names.query).linear(3 * hidden, hidden, bias)
        output = (layer / self.names.output).linear(hidden, hidden, bias)
        parts = split_qkv(qkv, hidden, hidden)
        return SelfAttention(self.spec, parts, output, self.rope, causal=False)

    @cached_property
    def rope(self) -> Rope:
        rope = RopeSettings(self.rope_settings(self.settings))
        return rope.build(self.spec.head_dim, self.source.max_model_len)


class NomicBert(_RotaryBert):
    architectures = ("NomicBertModel", "NomicBertForMaskedLM")
    model_types = ("nomic_bert",)
    # Ways to compute the same, the context's length, and scaling that starts only past it.
    inert_settings = ("*_positions", "rotary_scaling_factor")
    body_names = ("", "nomic_bert", "bert")
    names = Names(
        embedding_norm="emb_ln",
        layers="encoder.layers",
        query="attn.Wqkv",
        output="attn.out_proj",
        attention_norm="norm1",
        mlp_norm="norm2",
    )
    spellings: ClassVar = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "layer_norm_eps": "layer_norm_epsilon",
    }
    attention_bias = False

    def __init__(self, source: Source) -> None:
        settings = self.settings_of(source.checkpoint.config)
        settings.only("activation_function", "swiglu")
        settings.only("rotary_emb_fraction", 1)
        settings.only("scale_attn_weights", True)
        settings.only("moe_every_n_layers", 0)
        for key in ("prenorm", "use_rms_norm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"):
            settings.only(key, False)
        super().__init__(source)

    @classmethod
    def context_limit(cls, settings: Settings) -> int:
        trained = settings.size("max_trained_positions", 2048)
        return settings.size("max_position_embeddings", trained)

    @classmethod
    def rope_settings(cls, settings: Settings) -> Settings:
        return settings.with_defaults({"rope_theta": settings.number("rotary_emb_base", 1000)})

    def mlp(self, layer: Scope) -> FeedForward:
        return GatedMLP(
            (layer / "mlp.fc12").linear(self.inner, self.hidden),
            (layer / "mlp.fc11").linear(self.inner, self.hidden),
            (layer / "mlp.fc2").linear(self.hidden, self.inner),
            self.settings.activation("hidden_act", "silu"),
        )


class Gte(_RotaryBert):
    # Its first releases called it New.
    architectures = ("GteModel", "GteForMaskedLM", "NewModel", "NewForMaskedLM")
    model_types = ("gte", "new")
    inert_settings = ("logn_attention_clip1",)
    body_names = ("", "new", "gte")
    names = Names(
        query="attention.qkv_proj",
        output="attention.o_proj",
        attention_norm="attn_ln",
        mlp_norm="mlp_ln",
    )
    usual_types = 1
    attention_bias = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("layer_norm_type", "layer_norm")
        self.settings.only("logn_attention_scale", False)
        self.settings.only("pack_qkv", True)

    @classmethod
    def rope_settings(cls, settings: Settings) -> Settings:
        """Its own "ntk" scaling raises the base, and slows every frequency a little."""
        scaling = settings.section("rope_scaling")
        if scaling.text("type", "") != "ntk":
            return settings.with_defaults({"rope_theta": 160000.0})
        scaling.only_keys("type", "factor")
        factor, theta = scaling.number("factor"), settings.number("rope_theta", 10000.0)
        head_dim = settings.size("hidden_size") // settings.count("num_attention_heads")
        linear = {"type": "linear", "factor": factor ** (2 / max(head_dim, 1))}
        return Settings({**settings.values, "rope_theta": theta * factor, "rope_scaling": linear})

    def mlp(self, layer: Scope) -> FeedForward:
        both = (layer / "mlp.up_gate_proj").linear(2 * self.inner, self.hidden)
        up, gate = split_outputs(both, self.inner, self.inner)
        down = (layer / "mlp.down_proj").linear(self.hidden, self.inner, bias=True)
        return GatedMLP(gate, up, down, self.settings.activation("hidden_act", "gelu"))
