"""What llama.cpp's converter makes of each vision tower, for us to undo."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from selfright.weights.gguf.file import GgufFile

Config = dict[str, Any]


@dataclass(frozen=True)
class ProjectorKind:
    # transformers' modules or lone tensors, and their names in the file.
    # "*" is a layer's number.
    modules: Mapping[str, str]
    tokens: Mapping[str, str]  # keys of the config, and how their tokens are spelled
    # Adds the kind's own keys to a config that has those of every kind.
    complete: Callable[[GgufFile, Config], None]
    # The language model's, if its file does not tell it from that of a model that cannot see.
    architecture: str | None = None
    interleaved: tuple[str, ...] = ()  # modules in which the two halves of each head are
    channels_last: bool = False  # in a patch, as transformers has it; the file has them first
    offsets: Mapping[str, float] = field(default_factory=dict)  # added to these modules' weights


def _under(prefix: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.{name}": stored for name, stored in modules.items()}


def _layers(prefix: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.*.{name}": f"v.blk.*.{stored}" for name, stored in modules.items()}


def _qkv(form: str) -> dict[str, str]:
    return {form.format(name): f"attn_{name}" for name in "qkv"}


def _gated(mlp: str) -> dict[str, str]:
    return {f"{mlp}.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}


_SIGLIP = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    **_layers("encoder.layers", {"layer_norm1": "ln1", "layer_norm2": "ln2"}),
    **_layers("encoder.layers", {**_qkv("self_attn.{}_proj"), "self_attn.out_proj": "attn_out"}),
    **_layers("encoder.layers", {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}),
}
_QWEN = {
    "patch_embed.proj": "v.patch_embd",
    **_layers("blocks", {"norm1": "ln1", "norm2": "ln2", "attn.proj": "attn_out"}),
}
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_GEMMA4_PROJECTIONS = {**_qkv("self_attn.{}_proj"), "self_attn.o_proj": "attn_out", **_gated("mlp")}
_GEMMA4_LAYER = {
    **_GEMMA4_PROJECTIONS,  # their bounds
    **{f"{name}.linear": stored for name, stored in _GEMMA4_PROJECTIONS.items()},
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_GEMMA_NORM = "multi_modal_projector.mm_soft_emb_norm"


def _side(config: Config) -> int:
    return int(config["vision_config"]["image_size"] // config["vision_config"]["patch_size"])


def _gemma3(file: GgufFile, config: Config) -> None:
    merge = file.get("clip.vision.projector.scale_factor", int) or 4
    config["mm_tokens_per_image"] = (_side(config) // merge) ** 2


def _gemma4(file: GgufFile, config: Config) -> None:
    tower, shapes = config["vision_config"], {name: shape for name, shape, *_ in file.table}
    tower |= {
        "head_dim": tower["hidden_size"] // tower["num_attention_heads"],
        "position_embedding_size": math.prod(shapes.get("v.position_embd.weight", ())[1:-1]),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in shapes,
        "standardize": "v.std_bias" in shapes,
    }
    # No file says so, but only the models with embeddings for each layer read images causally.
    if not config.get("hidden_size_per_layer_input"):
        config["use_bidirectional_attention"] = "vision"


def _idefics3(file: GgufFile, config: Config) -> None:
    config["scale_factor"] = file.need("clip.vision.projector.scale_factor", int)
    if edge := file.get("clip.vision.preproc_image_size", int):
        config["image_processor"]["size"] = {"longest_edge": edge}


def _pixtral(file: GgufFile, config: Config) -> None:
    config["spatial_merge_size"] = file.need("clip.vision.spatial_merge_size", int)
    config["multimodal_projector_bias"] = any(name == "mm.1.bias" for name, *_ in file.table)
    config["vision_config"]["hidden_act"] = "silu" if file.get("clip.use_silu", bool) else "gelu"


def _qwen(file: GgufFile, config: Config) -> None:
    tower = config["vision_config"]
    tower |= {"depth": tower["num_hidden_layers"], "num_heads": tower["num_attention_heads"]}
    for bound in ("min_pixels", "max_pixels"):
        config["image_processor"][bound] = file.get(f"clip.vision.image_{bound}", int)


def _qwen2_5(file: GgufFile, config: Config) -> None:
    _qwen(file, config)
    tower, period = config["vision_config"], max(file.need("clip.vision.n_wa_pattern", int), 1)
    tower["fullatt_block_indexes"] = list(range(period - 1, tower["depth"], period))
    tower["window_size"] = file.get("clip.vision.window_size", int)
    tower["tokens_per_second"] = 2  # as in every published config


def _qwen3(file: GgufFile, config: Config) -> None:
    _qwen(file, config)
    tapped = file.get("clip.vision.is_deepstack_layers", np.ndarray)
    config["vision_config"] |= {
        "num_position_embeddings": _side(config) ** 2,
        "spatial_merge_size": file.get("clip.vision.spatial_merge_size", int),
        "deepstack_visual_indexes": [] if tapped is None else np.flatnonzero(tapped).tolist(),
    }


def deepstack_modules(config: Config) -> dict[str, str]:
    """The file numbers these by their layers, and transformers by their order."""
    parts = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
    return {
        f"model.visual.deepstack_merger_list.{index}.{name}": f"v.deepstack.{layer}.{stored}"
        for index, layer in enumerate(config["vision_config"].get("deepstack_visual_indexes", []))
        for name, stored in parts.items()
    }


KINDS = {
    "gemma3": ProjectorKind(
        {
            **_under("vision_tower.vision_model", _SIGLIP),
            _GEMMA_NORM: "mm.soft_emb_norm",
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
        },
        # Some files lack the third mark's own token. Its rows are replaced, so any serves.
        {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<pad>",
        },
        _gemma3,
        offsets={_GEMMA_NORM: 1.0},
    ),
    "gemma4v": ProjectorKind(
        {
            **_under(
                "model.vision_tower",
                _layers("encoder.layers", _GEMMA4_LAYER)
                | {"patch_embedder.input_proj": "v.patch_embd"}
                | {"patch_embedder.position_embedding_table": "v.position_embd.weight"}
                | {"std_bias": "v.std_bias", "std_scale": "v.std_scale"},
            ),
            "model.embed_vision.embedding_projection": "mm.input_projection",
        },
        {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"},
        _gemma4,
        channels_last=True,
    ),
    "idefics3": ProjectorKind(
        {
            **_under("model.vision_model", _SIGLIP),
            "model.connector.modality_projection.proj": "mm.model.fc",
        },
        {"image_token_id": "<image>"},
        _idefics3,
        "Idefics3ForConditionalGeneration",
    ),
    "pixtral": ProjectorKind(
        {
            **_under("vision_tower", {"patch_conv": "v.patch_embd", "ln_pre": "v.pre_ln"}),
            **_layers(
                "vision_tower.transformer.layers",
                {"attention_norm": "ln1", "ffn_norm": "ln2", "attention.o_proj": "attn_out"}
                | _qkv("attention.{}_proj")
                | _gated("feed_forward"),
            ),
            **_under("multi_modal_projector", {"linear_1": "mm.1", "linear_2": "mm.2"}),
            "multi_modal_projector.norm": "mm.input_norm",
            "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
        },
        {"image_token_index": "[IMG]"},
        _pixtral,
        "Mistral3ForConditionalGeneration",
        interleaved=("q_proj", "k_proj"),
    ),
    "qwen2.5vl_merger": ProjectorKind(
        _under(
            "model.visual",
            _QWEN
            | _layers("blocks", _qkv("attn.{}") | _gated("mlp"))
            | {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"},
        ),
        _QWEN_TOKENS,
        _qwen2_5,
    ),
    "qwen3vl_merger": ProjectorKind(
        _under(
            "model.visual",
            _QWEN
            | _layers("blocks", {"attn.qkv": "attn_qkv"})
            | _layers("blocks", {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"})
            | {"pos_embed": "v.position_embd", "merger.norm": "v.post_ln"}
            | {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"},
        ),
        _QWEN_TOKENS,
        _qwen3,
    ),
}
