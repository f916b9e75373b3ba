"""Writes small model folders, and reads them back in awkward pieces."""

import json

import numpy as np
from safetensors.numpy import save_file

from selfright.ops.matrices import Coded


def write_folder(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        save_file(tensors, folder / "model.safetensors")
    else:
        import safetensors.torch

        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def decode_in_pieces(matrix, step=13):
    """As a back end reads it, but with cuts that fall inside words, blocks and heads."""
    pieces = []
    for start in range(0, matrix.outputs, step):
        stop = min(start + step, matrix.outputs)
        rows = matrix.read(start, stop)
        assert rows.values.shape == (stop - start, matrix.inputs)
        if isinstance(matrix.format, Coded):
            assert int(rows.values.max()) < len(matrix.format.levels)
        for part in (rows.scales, rows.offsets):
            if part is not None:
                assert part.dtype == np.float32 or isinstance(matrix.format, Coded)
                assert part.shape == (stop - start, -(-matrix.inputs // matrix.format.group))
        if getattr(matrix.format, "compact", False):
            assert np.array_equal(rows.scales, rows.scales.astype(np.float16))
            zeros = rows.offsets[rows.scales != 0] / rows.scales[rows.scales != 0]
            assert np.array_equal(zeros, zeros.round())
        if hasattr(matrix.format, "bits"):
            assert rows.values.dtype == np.uint8
            assert int(rows.values.max()) < 1 << matrix.format.bits
        pieces.append(matrix.decode(start, stop))
    return np.concatenate(pieces)
