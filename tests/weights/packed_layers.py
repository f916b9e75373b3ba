"""Small layers packed by AutoAWQ's and AutoGPTQ's own code, and the weights that they stand for.

Neither package installs beside today's torch, so their output is kept in packed_layers.npz.
To make it again:

    pip install --no-deps --target MAKERS autoawq==0.2.7.post3 auto-gptq==0.7.1
    python -m tests.weights.packed_layers MAKERS
"""

import importlib
import sys
import types
from pathlib import Path

import numpy as np

PACKED = Path(__file__).with_suffix(".npz")
HIDDEN, INNER = 64, 96
SHAPES = ((HIDDEN, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
SCHEMES = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq4_act_order": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq4_channel": {"quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": False},
    "gptq8": {"quant_method": "gptq", "bits": 8, "group_size": 16, "desc_act": False},
}


def layer(scheme, outputs, inputs):
    """Weights [outputs, inputs], scales and zeros [outputs, groups], and each input's group."""
    settings = SCHEMES[scheme]
    random = np.random.RandomState(outputs * inputs + outputs)  # its stream never changes
    levels = 1 << settings["bits"]
    size = settings["group_size"] if settings["group_size"] > 0 else inputs
    group = np.arange(inputs) // size
    if settings.get("desc_act"):
        group = random.permutation(group)
    shape = (outputs, inputs // size)
    scales = (random.uniform(0.2, 0.5, shape) / levels).astype(np.float16).astype(np.float32)
    zeros = random.randint(levels // 4, 3 * levels // 4, shape).astype(np.float32)
    values = random.randint(0, levels, (outputs, inputs)).astype(np.float32)
    return (values - zeros[:, group]) * scales[:, group], scales, zeros, group


def packed(scheme, outputs, inputs):
    prefix = f"{scheme}.{outputs}x{inputs}."
    with np.load(PACKED) as saved:
        return {name.removeprefix(prefix): saved[name] for name in saved if prefix in name}


def _import_alone(makers, name):
    """Skips the packages' __init__ files, which need much that is not installed."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(makers.joinpath(*parts[:depth]))]
        sys.modules[package.__name__] = package
    return importlib.import_module(name)


def _pack_with_makers(makers):
    import torch
    import transformers.pytorch_utils  # noqa: F401

    awq = _import_alone(makers, "awq.modules.linear.gemm").WQLinear_GEMM
    gptq = _import_alone(makers, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    tensors = {}
    for scheme, settings in SCHEMES.items():
        for outputs, inputs in SHAPES:
            weights, scales, zeros, group = map(torch.from_numpy, layer(scheme, outputs, inputs))
            linear = torch.nn.Linear(inputs, outputs, bias=False)
            linear.weight.data = weights
            bits, size = settings["bits"], settings["group_size"]
            if scheme == "awq":
                module = awq.from_linear(linear, bits, size, scales=scales.T, zeros=zeros.T)
            else:
                module = gptq(bits, size, inputs, outputs, bias=False)
                module.pack(linear, scales, zeros, group.int())
            for name, tensor in module.state_dict().items():
                tensor = tensor.half() if name == "scales" else tensor
                tensors[f"{scheme}.{outputs}x{inputs}.{name}"] = tensor.contiguous().numpy()
    np.savez_compressed(PACKED, **tensors)


if __name__ == "__main__":
    _pack_with_makers(Path(sys.argv[1]))
