"""Qwen3.5's GGUF files, and Qwen3-Next's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from selfright.models import gguf_names as names
from selfright.models.llama import GGUF_MODULES
from selfright.ops.matrices import Ints, Matrix
from selfright.weights.gguf.layout import GgufLayout, Restorer, StoredLayer
from selfright.weights.gguf.restoring import changed, joined, log_of_decay, require

_DELTA_NET = "model.layers.*.linear_attn"


def _value_heads(layer: StoredLayer) -> Ints:
    """Where the file has each. It lists every key head's first value head, then every second."""
    heads, key_heads = layer.config["linear_num_value_heads"], layer.config["linear_num_key_heads"]
    stored = layer["ssm_dt.bias"]
    require(stored, stored.inputs == heads and heads % key_heads == 0)
    return np.arange(heads, dtype=np.int32).reshape(-1, key_heads).T.ravel()


def _key_rows(layer: StoredLayer) -> int:
    return int(layer.config["linear_num_key_heads"] * layer.config["linear_key_head_dim"])


def _regrouped(layer: StoredLayer, stored: Matrix, first: int = 0) -> Matrix:
    """Its outputs from `first` on belong to the value heads."""
    heads = _value_heads(layer)
    require(stored, 0 <= first < stored.outputs and (stored.outputs - first) % len(heads) == 0)
    outputs = np.arange(stored.outputs, dtype=np.int32)
    outputs[first:] = outputs[first:].reshape(len(heads), -1)[heads].ravel()
    return stored.take(outputs, "by key head")


def _per_head(layer: StoredLayer, stored: Matrix) -> Matrix:
    heads = _value_heads(layer)
    require(stored, stored.inputs == len(heads))
    return changed(stored, lambda values: values[:, heads])


def _pair(layer: StoredLayer, both: str, first: str, second: str, last: int) -> list[Matrix]:
    """Newer files hold two projections in one tensor. The second has `last` outputs."""
    if f"{both}.weight" not in layer:
        return [layer[f"{first}.weight"], layer[f"{second}.weight"]]
    stored = layer[f"{both}.weight"]
    cut = stored.outputs - last
    require(stored, 0 < cut < stored.outputs)
    return [stored.slice(0, cut), stored.slice(cut, stored.outputs)]


def _qkv_and_z(layer: StoredLayer) -> list[Matrix]:
    values = layer.config["linear_num_value_heads"] * layer.config["linear_value_head_dim"]
    return _pair(layer, "attn_qkv_gate", "attn_qkv", "attn_gate", values)


def _b_and_a(layer: StoredLayer) -> list[Matrix]:
    heads = layer.config["linear_num_value_heads"]
    return _pair(layer, "ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads)


def _output(layer: StoredLayer) -> Matrix:
    stored, heads = layer["ssm_out.weight"], _value_heads(layer)
    require(stored, stored.inputs % len(heads) == 0)
    return stored.reorder_inputs(heads)


def _fused_inputs(layer: StoredLayer) -> Matrix:
    if "ssm_in.weight" in layer:
        return layer["ssm_in.weight"]
    (qkv, z), keys = _qkv_and_z(layer), _key_rows(layer)
    require(qkv, 0 < 2 * keys < qkv.outputs)
    parts = [qkv.slice(0, keys), qkv.slice(keys, 2 * keys), qkv.slice(2 * keys, qkv.outputs), z]
    return joined(parts, layer.config["linear_num_key_heads"])


def _implied(config: Mapping[str, Any]) -> dict[str, Any]:
    recurrent = names.layers_with(config, "ssm_a")
    return {
        "layer_types": names.layer_types(recurrent, "linear_attention"),
        "linear_value_head_dim": config["_values"] // config["linear_num_value_heads"],
    }


def _in_delta_net(restorers: Mapping[str, Restorer]) -> dict[str, Restorer]:
    # Unlike the other norms, DeltaNet's is stored as it is.
    every = {"norm.weight": lambda layer: layer["ssm_norm.weight"], **restorers}
    return {f"{_DELTA_NET}.{name}": restore for name, restore in every.items()}


QWEN3_5 = GgufLayout(
    "qwen35",
    "qwen3_5_text",
    GGUF_MODULES | names.POST_ATTENTION_NORM,
    settings={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "ssm.inner_size": "_values",
    },
    implied=_implied,
    norm_offset=1.0,
    restored=_in_delta_net(
        {
            "in_proj_qkv.weight": lambda at: _regrouped(at, _qkv_and_z(at)[0], 2 * _key_rows(at)),
            "in_proj_z.weight": lambda at: _regrouped(at, _qkv_and_z(at)[1]),
            "in_proj_b.weight": lambda at: _regrouped(at, _b_and_a(at)[0]),
            "in_proj_a.weight": lambda at: _regrouped(at, _b_and_a(at)[1]),
            "conv1d.weight": lambda at: _regrouped(at, at["ssm_conv1d.weight"], 2 * _key_rows(at)),
            "A_log": lambda at: _per_head(at, log_of_decay(at["ssm_a"])),
            "dt_bias": lambda at: _per_head(at, at["ssm_dt.bias"]),
            "out_proj.weight": _output,
        }
    ),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    modules={
        **QWEN3_5.modules,
        **names.EXPERT_MODULES,
        **names.mlp_names("mlp.shared_expert", "_shexp"),
        **names.in_layers({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}),
    },
    settings={
        **QWEN3_5.settings,
        **names.EXPERT_SETTINGS,
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    architecture="qwen3next",
    model_type="qwen3_next",
    modules={
        **QWEN3_5_MOE.modules,
        f"{_DELTA_NET}.in_proj_ba": "blk.*.ssm_ba",
        f"{_DELTA_NET}.conv1d": "blk.*.ssm_conv1d",
        f"{_DELTA_NET}.dt_bias": "blk.*.ssm_dt.bias",
        f"{_DELTA_NET}.out_proj": "blk.*.ssm_out",
    },
    restored=_in_delta_net(
        {"in_proj_qkvz.weight": _fused_inputs, "A_log": lambda at: log_of_decay(at["ssm_a"])}
    ),
)
