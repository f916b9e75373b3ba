"""Quantised layouts against their makers' packing code, and whole models against transformers."""

import numpy as np
import pytest

from selfright.ops.matrices import Affine, Fp8
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from tests.models.support import build, logprobs
from tests.weights import packed_layers
from tests.weights.packed_layers import HIDDEN, INNER, SHAPES
from tests.weights.support import decode_in_pieces, write_folder

COMPRESSED = {
    "fp8_tensor": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    "fp8_channel": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "fp8_block": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [16, 32]},
    "w8a8": {"num_bits": 8, "strategy": "channel"},
    "w8a8_tensor_zero": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
    "w4a16": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "w4a16_zeros": {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False},
    "w8a16": {"num_bits": 8, "strategy": "channel"},
}
SCHEMES = [*packed_layers.SCHEMES, "gptq_v2", "deepseek_fp8", *COMPRESSED, "mxfp4", "nvfp4"]


def quantize(scheme, outputs, inputs):
    """A quantization_config, one layer's tensors, and the weights that its makers read in them."""
    import torch

    if scheme in COMPRESSED:
        return _by_compressed_tensors(scheme, outputs, inputs)
    if scheme.endswith("fp4"):
        return _four_bit_floats(scheme, outputs, inputs)
    if scheme == "deepseek_fp8":
        return _by_transformers_fp8(outputs, inputs)
    name = "gptq4_act_order" if scheme == "gptq_v2" else scheme
    config, tensors = packed_layers.SCHEMES[name], packed_layers.packed(name, outputs, inputs)
    if scheme == "gptq_v2":  # GPTQModel's conversion
        config = config | {"checkpoint_format": "gptq_v2"}
        tensors["qzeros"] = tensors["qzeros"] + np.int32(0x11111111)
    tensors = {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}
    return config, tensors, packed_layers.layer(name, outputs, inputs)[0]


def _random_weights(outputs, inputs):
    import torch

    torch.manual_seed(outputs + 2 * inputs)
    return torch.randn(outputs, inputs) * torch.rand(outputs, 1) * 0.3


def _by_compressed_tensors(name, outputs, inputs):
    import torch
    from compressed_tensors.compressors.base import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(**COMPRESSED[name])
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    format = "float" if "fp8" in name else "pack" if "a16" in name else "int"
    compressor = BaseCompressor.get_value_from_registry(f"{format}-quantized")
    shape = {
        "tensor": (1,),
        "channel": (outputs, 1),
        "group": (outputs, inputs // (arguments.group_size or 1)),
        "block": (outputs // 16, inputs // 32),
    }[arguments.strategy]
    state = {"weight": _random_weights(outputs, inputs)}
    state["weight_scale"] = (1 + torch.rand(shape)) / (1 << arguments.num_bits)
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(1, 4, shape, dtype=torch.int8)
    tensors = compressor.compress(state, scheme)
    config = {
        "quant_method": "compressed-tensors",
        "format": f"{format}-quantized",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ["lm_head"],
    }
    return config, tensors, compressor.decompress(tensors, scheme)["weight"].numpy()


def _four_bit_floats(name, outputs, inputs):
    import torch
    from compressed_tensors.compressors.base import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme = preset_name_to_scheme(f"{name.upper()}A16", ["Linear"])
    shape = (outputs, inputs // scheme.weights.group_size)
    state = {"weight": _random_weights(outputs, inputs)}
    if name == "nvfp4":
        state["weight_scale"] = (20 + 60 * torch.rand(shape)).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([700.0])
    else:
        state["weight_scale"] = 2.0 ** torch.randint(-5, -2, shape)
    format = f"{name}-pack-quantized"
    tensors = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": format}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    # Its compressor decompresses only to bfloat16.
    values = unpack_fp4_from_uint8(tensors["weight_packed"], outputs, inputs, torch.float32)
    whole = state.get("weight_global_scale")
    weights = dequantize(values, state["weight_scale"], args=scheme.weights, global_scale=whole)
    return config, tensors, weights.numpy()


def _by_transformers_fp8(outputs, inputs):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(32, 16))
    packer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = packer.convert({"x.weight": [_random_weights(outputs, inputs)]})
    tensors = {name.removeprefix("x."): tensor for name, tensor in tensors.items()}
    scales = tensors["weight_scale_inv"].repeat_interleave(32, 0).repeat_interleave(16, 1)
    return config.to_dict(), tensors, (tensors["weight"].float() * scales).numpy()


def one_layer(folder, config, tensors):
    named = {f"x.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    return Checkpoint(write_folder(folder, named, quantization_config=config))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_decodes_to_its_makers_weights_at_its_own_width(scheme, tmp_path):
    for outputs, inputs in SHAPES[1:]:
        config, tensors, expected = quantize(scheme, outputs, inputs)
        checkpoint = one_layer(tmp_path, config, tensors)
        assert checkpoint.has("x.weight")
        matrix = checkpoint.matrix("x.weight", outputs, inputs)
        checkpoint.check_all_used()
        np.testing.assert_allclose(decode_in_pieces(matrix), expected, rtol=0, atol=2e-7)
        if "fp8" in scheme:
            assert isinstance(matrix.format, Fp8)
        else:
            assert matrix.format.bits == (8 if "8" in scheme else 4)
        assert (matrix.input_order is not None) == (scheme in ("gptq4_act_order", "gptq_v2"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_matches_transformers_given_the_decoded_weights(scheme, tmp_path):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": 256}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2))
    tensors = {}
    for name, tensor in model.state_dict().items():
        if "_proj" in name:
            config, parts, decoded = quantize(scheme, *tensor.shape)
            tensor.copy_(torch.from_numpy(decoded))
            tensors |= {name.replace("weight", part): t.contiguous() for part, t in parts.items()}
        else:
            tensors[name] = tensor.normal_(1, 0.2) if tensor.ndim == 1 else tensor.normal_(0, 0.4)
    write_folder(tmp_path, tensors, **model.config.to_dict(), quantization_config=config)
    tokens = torch.randint(256, (40,))
    with torch.no_grad():
        expected = model(tokens[None]).logits[0].log_softmax(-1).numpy()
    assert expected.std() > 2

    assert np.abs(logprobs(build(tmp_path), tokens.numpy(), prefill=36) - expected).max() < 1e-3
    rounded = logprobs(build(tmp_path), tokens.numpy(), prefill=36, exact=False)
    assert np.abs(rounded - expected).mean() < 0.15
    assert np.array_equal(logprobs(build(tmp_path), tokens.numpy(), 3, exact=False), rounded)


def test_fp8_blocks_may_overhang_the_matrix(tmp_path):
    import torch

    values = _random_weights(40, 72).mul(100).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 3)
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tensors = {"weight": values, "weight_scale_inv": scales, "input_scale": torch.ones(())}
    checkpoint = one_layer(tmp_path, config, tensors)
    expected = values.float() * torch.kron(scales, torch.ones(32, 32))[:40, :72]
    assert np.array_equal(decode_in_pieces(checkpoint.matrix("x.weight", 40, 72)), expected)
    checkpoint.check_all_used()


def test_a_gptq_zero_point_of_nought_survives_the_first_format(tmp_path):
    config, tensors, _ = quantize("gptq_v2", INNER, HIDDEN)
    tensors["qzeros"] &= 0x70F00F00
    expected = one_layer(tmp_path, config, tensors).matrix("x.weight", INNER, HIDDEN).decode()
    tensors["qzeros"] -= 0x11111111  # as GPTQModel saves it
    first = one_layer(tmp_path, config | {"checkpoint_format": "gptq"}, tensors)
    assert np.array_equal(first.matrix("x.weight", INNER, HIDDEN).decode(), expected)


def test_a_compressed_tensors_group_may_leave_the_weights_as_floats(tmp_path):
    import torch

    config, tensors, plain = quantize("w4a16", INNER, HIDDEN)
    activations = {"targets": ["Linear"], "weights": None, "input_activations": {"num_bits": 8}}
    config["config_groups"]["group_1"] = activations
    mixed = one_layer(tmp_path, config, tensors).matrix("x.weight", INNER, HIDDEN)
    np.testing.assert_allclose(mixed.decode(), plain, atol=1e-6)

    del config["config_groups"]["group_0"]
    floats = {"weight": torch.tensor(plain), "input_scale": torch.ones(1)}
    checkpoint = one_layer(tmp_path, config | {"format": "dense"}, floats)
    assert np.array_equal(checkpoint.matrix("x.weight", INNER, HIDDEN).decode(), plain)
    checkpoint.check_all_used()


def test_compressed_tensors_act_order(tmp_path):
    import torch

    config, tensors, plain = quantize("w4a16", INNER, HIDDEN)
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    groups = torch.arange(HIDDEN, dtype=torch.int32) % 2
    matrix = one_layer(tmp_path, config, tensors | {"weight_g_idx": groups}).matrix(
        "x.weight", INNER, HIDDEN
    )
    scales = tensors["weight_scale"].numpy()
    expected = plain / scales.repeat(32, axis=1) * scales[:, groups]
    assert matrix.format == Affine(4, 32)
    np.testing.assert_allclose(decode_in_pieces(matrix), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, t: t.pop("qzeros"), "x.qzeros is missing"),
        (lambda c, t: t.update(scales=t["scales"][:1]), r"x.scales .* shape \[1, 96\]"),
        (lambda c, t: t.update(qweight=t["qweight"].long()), "x.qweight .* type I64"),
        (lambda c, t: t["g_idx"].fill_(7), "x.g_idx .* does not put 32 inputs"),
        (lambda c, t: c.update(desc_act=False), "x.g_idx .* desc_act"),
        (lambda c, t: c.update(bits=3), "bits 3"),
        (lambda c, t: c.update(group_size=0), "group or block size of 0"),
        (lambda c, t: c.update(checkpoint_format="marlin"), "'marlin'"),
        (lambda c, t: c.update(quant_method="bitsandbytes"), "'bitsandbytes'.*fp8, awq, gptq"),
        (lambda c, t: c.update(quant_method="awq", version="gemv"), "'gemv'"),
        (lambda c, t: c.update(quant_method="fp8", weight_block_size=128), "malformed"),
    ],
)
def test_what_does_not_fit_is_named(change, message, tmp_path):
    config, tensors, _ = quantize("gptq4_act_order", INNER, HIDDEN)
    change(config := dict(config), tensors)
    with pytest.raises(CheckpointError, match=message):
        one_layer(tmp_path, config, tensors).matrix("x.weight", INNER, HIDDEN).decode()
