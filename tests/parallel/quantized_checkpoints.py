"""Writes a checkpoint of random weights in a quantised format, for any config.

The formats' layouts are checked against their makers in tests/weights. These files are for
comparing one rank with several, so any bits will do, at scales that make attention peaked.
"""

import json
import struct
from unittest.mock import patch

import numpy as np

from selfright.weights.dummy import DummyWeights
from tests.models.support import build

GROUP = 32
SCHEMES = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [GROUP, GROUP]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
}
_TYPES = {"uint8": "F8_E4M3", "int32": "I32", "float16": "F16", "float32": "F32"}


def write_quantized(folder, config, scheme):
    folder.mkdir(exist_ok=True)
    config = config | {"quantization_config": SCHEMES[scheme]}
    (folder / "config.json").write_text(json.dumps(config))
    random, tensors = np.random.default_rng(0), {}
    for name, shape in _shapes(folder).items():
        noise = random.standard_normal(shape, np.float32)
        if len(shape) == 1:
            tensors[name] = noise * np.float32(0.2) + np.float32(name.endswith("weight"))
        elif "_proj" not in name:
            tensors[name] = (noise * 3 * shape[1] ** -0.5).astype(np.float16)
        else:
            gain = 1.6 if "self_attn" in name and "o_proj" not in name else 1.0
            parts = _quantized(scheme, *shape, gain * shape[1] ** -0.5, random)
            tensors |= {name.replace("weight", part): value for part, value in parts.items()}
    _save(tensors, folder / "model.safetensors")
    return folder


def _shapes(folder):
    """Of every tensor that the model asks for."""
    with (
        patch.object(DummyWeights, "matrix", autospec=True, side_effect=DummyWeights.matrix) as m,
        patch.object(DummyWeights, "vector", autospec=True, side_effect=DummyWeights.vector) as v,
    ):
        build(folder, load_format="dummy")
    return {call.args[1]: call.args[2:4] for call in m.call_args_list + v.call_args_list}


def _quantized(scheme, outputs, inputs, deviation, random):
    def words(*shape):
        return random.integers(0, 1 << 32, shape, np.uint32).view(np.int32)

    groups = inputs // GROUP
    if scheme == "fp8":  # either sign, from 0.5 to 2
        values = random.integers(0x30, 0x40, (outputs, inputs), np.uint8)
        values |= random.integers(0, 2, values.shape, np.uint8) << 7
        scales = random.uniform(0.5, 1.2, (-(-outputs // GROUP), groups)) * deviation
        return {"weight": values, "weight_scale_inv": scales.astype(np.float32)}
    zeros = words(groups, outputs // 8) & 0x11111111  # 7 or 8, which GPTQ stores less one
    scales = (random.uniform(0.15, 0.3, (groups, outputs)) * deviation).astype(np.float16)
    if scheme == "awq":
        values = words(inputs, outputs // 8)
        return {"qweight": values, "qzeros": zeros + 0x77777777, "scales": scales}
    order = (random.permutation(inputs) // GROUP).astype(np.int32)
    values = words(inputs // 8, outputs)
    return {"qweight": values, "qzeros": zeros + 0x66666666, "scales": scales, "g_idx": order}


def _save(tensors, file):
    """The safetensors library writes FP8 only through torch, which is slow to import."""
    header, start = {}, 0
    for name, tensor in tensors.items():
        span, start = [start, start + tensor.nbytes], start + tensor.nbytes
        kind = _TYPES[tensor.dtype.name]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    contents = (tensor.tobytes() for tensor in tensors.values())
    file.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *contents]))
