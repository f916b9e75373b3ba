import numpy as np
import pytest
import torch

from selfright.server.pooling.packing import pack

TYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@pytest.mark.parametrize("kind", TYPES)
def test_numbers_are_rounded_as_torch_rounds_them(kind):
    ties = np.arange(-2048, 2048) / 2.0 ** np.array([[3], [9], [18]])
    numbers = np.concatenate([*ties, np.random.default_rng(0).normal(size=4096)], dtype="f4")
    expected = torch.from_numpy(numbers).to(TYPES[kind]).view(torch.uint8).numpy()
    assert pack(numbers, kind) == expected.tobytes()
    width = len(expected) // len(numbers)
    assert pack(numbers, kind, "big") == expected.reshape(-1, width)[:, ::-1].tobytes()
