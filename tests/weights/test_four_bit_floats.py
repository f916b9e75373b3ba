"""gpt-oss's MXFP4, ModelOpt's checkpoints, and those that mix schemes."""

import json
import shutil

import numpy as np
import pytest

from selfright.models.registry import read_checkpoint
from selfright.ops.matrices import MXFP4, NVFP4, Dense, Fp8
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from tests.models.support import build, logprobs, transformers_logprobs, transformers_model
from tests.support.checkpoints import edited_copy, random_checkpoint, reference
from tests.weights.support import decode_in_pieces, write_folder
from tests.weights.test_quantized import quantize

BFLOAT16 = Dense("bfloat16")


def test_gpt_oss_in_mxfp4_matches_transformers_reading_of_it(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def declare(config):
        config["quantization_config"] = {"quant_method": "mxfp4"}

    torch.manual_seed(0)
    source = random_checkpoint("gpt_oss")
    model, tensors = transformers_model(source), load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
        model.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales))
    folder = edited_copy(source, tmp_path / "model", declare)
    save_file(tensors, folder / "model.safetensors")

    tokens = reference("gpt_oss")[0][:48]
    expected, ours = transformers_logprobs(model, tokens), build(folder)
    assert ours.layers[0].mlp.experts[3].up.matrix.format == MXFP4
    assert np.abs(logprobs(ours, tokens, prefill=44) - expected).max() < 1e-3
    rounded = logprobs(ours, tokens, exact=False)
    assert np.abs(rounded - expected).mean() < 0.15
    assert np.array_equal(logprobs(ours, tokens, 3, exact=False), rounded)

    tensors["model.layers.1.mlp.experts.down_proj_scales"] = scales[:, 1:].contiguous()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"down_proj_scales .* has shape"):
        build(folder)


def mixed_layers():
    """Modules in FP8, NVFP4 and floats, as compressed-tensors names their parts."""
    import torch

    schemes = {"a.q_proj": "fp8_tensor", "a.experts.7.up_proj": "nvfp4"}
    layers = {module: quantize(scheme, 40, 64) for module, scheme in schemes.items()}
    tensors = {"lm_head.weight": torch.ones(40, 64, dtype=torch.bfloat16)}
    for module, (_, parts, _) in layers.items():
        tensors |= {f"{module}.{name}": part.contiguous() for name, part in parts.items()}
    return tensors, layers


def check_mixed(folder, layers):
    checkpoint = Checkpoint(folder)
    for (module, (*_, expected)), format in zip(layers.items(), (Fp8(64), NVFP4), strict=True):
        matrix = checkpoint.matrix(f"{module}.weight", 40, 64)
        assert matrix.format == format
        np.testing.assert_allclose(decode_in_pieces(matrix), expected, rtol=3e-7)
    assert checkpoint.matrix("lm_head.weight", 40, 64).format == BFLOAT16
    checkpoint.check_all_used()


@pytest.mark.parametrize("target", ["Linear", "re:.*experts", "a.experts.7.up_proj"])
def test_compressed_tensors_may_mix_schemes(target, tmp_path):
    tensors, layers = mixed_layers()
    groups = {}
    for (config, *_), named in zip(layers.values(), ("re:.*q_proj$", target), strict=True):
        stated = {"targets": [named], "format": config["format"]}
        groups[f"group_{len(groups)}"] = config["config_groups"]["group_0"] | stated
    config = config | {"format": "mixed-precision", "config_groups": groups}
    check_mixed(write_folder(tmp_path, tensors, quantization_config=config), layers)


def test_modelopt_mixes_schemes_in_a_file_of_its_own(tmp_path):
    import torch

    tensors, layers = mixed_layers()
    up = "a.experts.7.up_proj"
    tensors[f"{up}.weight"] = tensors.pop(f"{up}.weight_packed")
    tensors[f"{up}.weight_scale_2"] = 1 / tensors.pop(f"{up}.weight_global_scale")[0]
    tensors |= {name: torch.ones(()) for name in (f"{up}.input_scale", "a.k_proj.k_scale")}
    named = {"a.q_proj": {"quant_algo": "FP8"}}
    named["a.experts"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": named}
    folder = write_folder(tmp_path, tensors)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    check_mixed(folder, layers)

    tensors[f"{up}.weight_scale_2"] *= np.nan
    with pytest.raises(CheckpointError, match="weight_scale_2 is nan"):
        check_mixed(write_folder(tmp_path, tensors), layers)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'.*FP8, .*NVFP4"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "malformed.*quantized_layers"),
        ({"quant_algo": "FP8", "exclude_modules": ["re:("]}, "malformed"),
    ],
)
def test_what_modelopt_states_and_we_do_not_read_is_named(stated, message, tmp_path):
    folder = write_folder(tmp_path, {}, quantization_config={"quant_method": "modelopt"} | stated)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(folder).check_files()


_NESTED = "model.language_model.layers"
PUBLISHED = {
    "openai--gpt-oss-20b": {
        "model.layers.3.mlp.experts.gate_up_proj": MXFP4,
        "model.layers.3.mlp.experts.gate_up_proj_bias": BFLOAT16,
        "model.layers.3.self_attn.q_proj.weight": BFLOAT16,
    },
    "nvidia--Gemma-4-31B-IT-NVFP4": {
        f"{_NESTED}.3.mlp.up_proj.weight": NVFP4,
        f"{_NESTED}.3.self_attn.q_proj.weight": BFLOAT16,
    },
    "nvidia--Llama-3.1-70B-Instruct-FP8": {
        "model.layers.3.mlp.up_proj.weight": Fp8(64),
        "lm_head.weight": BFLOAT16,
    },
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": {
        "backbone.layers.0.mixer.in_proj.weight": Fp8(64),
    },
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": {
        "backbone.layers.0.mixer.in_proj.weight": Fp8(64),
        "backbone.layers.1.mixer.experts.5.up_proj.weight": NVFP4,
        "backbone.layers.12.mixer.q_proj.weight": BFLOAT16,
    },
    "nvidia--Qwen3.6-35B-A3B-NVFP4": {
        f"{_NESTED}.0.linear_attn.in_proj_z.weight": Fp8(64),
        f"{_NESTED}.0.linear_attn.in_proj_a.weight": BFLOAT16,
        f"{_NESTED}.0.mlp.experts.5.up_proj.weight": NVFP4,
        "lm_head.weight": NVFP4,
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_each_layer_its_format(name, shared_data, tmp_path):
    config = shared_data / "configs" / "current" / f"{name}.json"
    shutil.copyfile(config, tmp_path / "config.json")
    if name.startswith("nvidia"):
        shutil.copyfile(config.with_suffix(".hf_quant"), tmp_path / "hf_quant_config.json")
    checkpoint = read_checkpoint(tmp_path, "dummy")
    for tensor, format in PUBLISHED[name].items():
        matrix = checkpoint.matrix(tensor, 64, 64)
        assert matrix.format == format, tensor
        assert matrix.decode().std() == pytest.approx(0.02, rel=0.1)
