"""A layer's experts in one FP8 tensor, as each publisher lays them out."""

import numpy as np
import pytest

from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from tests.weights.support import decode_in_pieces, write_folder

EXPERTS, OUTPUTS, INPUTS = 3, 64, 96
NAME = "experts.gate_up_proj"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}
PLAIN = {"quant_method": "fp8"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def stack(folder, config, suffix, grid, transposed):
    """A checkpoint, and its weights. `grid` is the shape of the scales, were it not transposed."""
    import torch

    torch.manual_seed(0)
    values = torch.randn(EXPERTS, OUTPUTS, INPUTS).to(torch.float8_e4m3fn)
    spread = scales = torch.rand(grid) + 0.5
    for axis, blocks in enumerate(grid):
        spread = spread.repeat_interleave(values.shape[axis] // blocks, axis)
    weights = (values.float() * spread).reshape(-1, INPUTS).numpy()
    tensors = {NAME: values, NAME + suffix: scales}
    if transposed:
        tensors = {
            name: each.mT.contiguous() if each.ndim else each for name, each in tensors.items()
        }
    tensors[f"{NAME}_input_scale"] = torch.ones(())
    return Checkpoint(write_folder(folder, tensors, quantization_config=config)), weights


@pytest.mark.parametrize(
    ("config", "suffix", "grid", "transposed"),
    [
        (BLOCKS, "_scale_inv", (EXPERTS, 4, 3), True),
        (BLOCKS, "_scale_inv", (EXPERTS, 4, 3), False),
        (PLAIN, "_scale_inv", (EXPERTS, 1, 1), False),
        (PLAIN, "_scale", (EXPERTS, OUTPUTS, 1), False),
        (MODELOPT, "_weight_scale", (), True),
    ],
    ids=["Qwen3-VL", "transformers", "a scale for each expert", "Granite 4", "Llama 4"],
)
def test_it_decodes_as_torch_does(config, suffix, grid, transposed, tmp_path):
    checkpoint, weights = stack(tmp_path, config, suffix, grid, transposed)
    matrix = checkpoint.matrix(NAME, EXPERTS * OUTPUTS, INPUTS, transposed)
    np.testing.assert_allclose(decode_in_pieces(matrix), weights, rtol=1e-6)
    checkpoint.check_all_used()
    with pytest.raises(CheckpointError, match=f"{NAME} .* has shape"):
        checkpoint.matrix(NAME, EXPERTS * OUTPUTS, INPUTS, not transposed)


def test_scales_of_other_blocks_are_named(tmp_path):
    checkpoint, _ = stack(tmp_path, BLOCKS, "_scale_inv", (EXPERTS, 2, 3), False)
    with pytest.raises(CheckpointError, match=r"_scale_inv .* calls for \[3, 4, 3\]"):
        checkpoint.matrix(NAME, EXPERTS * OUTPUTS, INPUTS)
