"""Model folders as torch and safetensors write them, and random weights."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from selfright.ops.matrices import Affine, Dense, Fp8
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from tests.weights.support import decode_in_pieces, write_folder


@pytest.fixture(scope="module")
def state():
    import torch

    torch.manual_seed(0)
    shared = torch.randn(60, 24)
    return {
        "f32": torch.randn(30, 24),
        "f16": torch.randn(30, 24).half(),
        "bf16": torch.nn.Parameter(torch.randn(30, 24).bfloat16()),
        "view": shared[20:50],
        "strided": torch.randn(24, 30).T,
        "every_other": shared[::2],
    }


def save(folder, state, layout, shards):
    import safetensors.torch
    import torch

    whole = "model.safetensors" if layout == "safetensors" else "pytorch_model.bin"
    files = {name: f"{i % shards}-{whole}" if shards > 1 else whole for i, name in enumerate(state)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in state.items() if files[name] == file}
        if layout == "safetensors":
            copies = {name: t.detach().contiguous().clone() for name, t in part.items()}
            safetensors.torch.save_file(copies, folder / file, {"format": "pt"})
        else:
            torch.save(part, folder / file, _use_new_zipfile_serialization=layout == "zip")
    if shards > 1:
        (folder / f"{whole}.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text("{}")


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("layout", ["safetensors", "zip", "legacy"])
def test_every_layout_gives_the_saved_values(state, layout, shards, tmp_path):
    save(tmp_path, state, layout, shards)
    checkpoint = Checkpoint(tmp_path)
    for name, tensor in state.items():
        expected = tensor.detach().float().numpy()
        matrix = checkpoint.matrix(name, 30, 24)
        assert matrix.format == Dense(str(tensor.dtype).removeprefix("torch."))
        assert np.array_equal(decode_in_pieces(matrix), expected)
        assert np.array_equal(decode_in_pieces(checkpoint.matrix(name, 24, 30, True)), expected.T)
        assert np.array_equal(checkpoint.vector(name, 720).read(), expected.ravel())
    checkpoint.check_all_used()


@pytest.mark.parametrize("layout", ["safetensors", "zip", "legacy"])
def test_a_missing_or_truncated_shard_is_named(state, layout, tmp_path):
    save(tmp_path, state, layout, shards=3)
    (shard,) = tmp_path.glob("1-*")
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=f"{shard}.* truncated"):
        Checkpoint(tmp_path).check_files()
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=f"{shard}.* git lfs pull"):
        Checkpoint(tmp_path).check_files()
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard} is missing"):
        Checkpoint(tmp_path).check_files()


def test_a_modules_state_dict_is_read_without_torch(tmp_path):
    import torch

    layer = torch.nn.Linear(3, 2)
    (tmp_path / "config.json").write_text("{}")
    state = layer.state_dict()
    state["fp8"] = torch.ones(2, 2).to(torch.float8_e4m3fn)
    torch.save(state, tmp_path / "pytorch_model.bin")
    script = (
        "import sys; from selfright.weights.checkpoint import Checkpoint; "
        "print(Checkpoint(sys.argv[1]).vector('bias', 2).read().tolist(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == f"{layer.bias.tolist()} False"


def test_missing_extra_and_misshapen_tensors_are_named(tmp_path):
    tensors = {"a": np.zeros((2, 3, 4), np.float32), "b.x": np.zeros(4, np.int32)}
    checkpoint = Checkpoint(write_folder(tmp_path, tensors))
    assert checkpoint.matrix("a", 6, 4) is checkpoint.matrix("a", 6, 4)
    assert checkpoint.matrix("a", 2, 12).decode().shape == (2, 12)
    with pytest.raises(CheckpointError, match=r"tensor a .*\[2, 3, 4\].*\[4, 6\]"):
        checkpoint.matrix("a", 4, 6)
    with pytest.raises(CheckpointError, match="tensor c is missing"):
        checkpoint.vector("c", 4)
    with pytest.raises(CheckpointError, match=r"no use for: 'b\.x'"):
        checkpoint.check_all_used()
    checkpoint.check_all_used(ignore=["b.*"])
    with pytest.raises(CheckpointError, match=r"b\.x .* type I32"):
        checkpoint.vector("b.x", 4)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    write_folder(tmp_path, {"a": np.zeros(1, np.float32)})
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    index = {"weight_map": {"a": f"../{tmp_path.name}/a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="not the name of a file in its folder"):
        Checkpoint(tmp_path).check_files()


def test_threads_read_at_once_and_leave_no_file_open_or_mapped(tmp_path):
    values = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
    matrix = Checkpoint(write_folder(tmp_path, {"a": values})).matrix("a", 48, 64, transposed=True)
    descriptors = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: matrix.decode(row, row + 1), range(48)))
    assert np.array_equal(np.concatenate(rows), values.T)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()

    os.truncate(tmp_path / "model.safetensors", 200)
    with pytest.raises(CheckpointError, match="truncated"):
        matrix.decode()


def test_the_fingerprint_follows_the_weights_and_the_config(tmp_path):
    write_folder(tmp_path, {"a": np.zeros(4, np.float32)})
    first = Checkpoint(tmp_path).fingerprint
    assert Checkpoint(tmp_path).fingerprint == first
    assert Checkpoint(tmp_path, hf_overrides={"x": 1}).fingerprint != first
    os.utime(tmp_path / "model.safetensors", (1, 1))
    assert Checkpoint(tmp_path).fingerprint != first


def test_overrides_update_a_nested_config_and_replace_other_values(tmp_path):
    write_folder(tmp_path, {}, text_config={"a": 1, "b": 2}, id2label={"x": 1})
    overrides = {"text_config": {"b": 3}, "id2label": {"y": 2}}
    config = Checkpoint(tmp_path, hf_overrides=overrides).config
    assert config == {"text_config": {"a": 1, "b": 3, "id2label": {"y": 2}}, "id2label": {"y": 2}}


@pytest.mark.parametrize(
    ("config", "format"),
    [
        ({"torch_dtype": "bfloat16"}, Dense("bfloat16")),
        ({"text_config": {"dtype": "float16"}}, Dense("float16")),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, Fp8(64)),
        (
            {"dtype": "float16", "quantization_config": {"quant_method": "awq"}},
            Affine(4, 128, True),
        ),
    ],
)
def test_dummy_weights_are_gaussian_in_the_configs_format(config, format, tmp_path):
    checkpoint = Checkpoint(write_folder(tmp_path, {}, **config), "dummy")
    matrix = checkpoint.matrix("model.layers.0.mlp.up_proj.weight", 1100, 512)
    values = matrix.decode()
    assert matrix.format == format
    assert np.array_equal(decode_in_pieces(matrix, 333), values)
    assert abs(values.mean()) < 1e-3
    assert values.std() == pytest.approx(0.02, rel=0.06)
    assert (values**4).mean() / values.var() ** 2 == pytest.approx(3, abs=0.3)
    assert len(np.unique(values, axis=0)) == 1100
    for name in ("model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.gate.weight"):
        assert isinstance(checkpoint.matrix(name, 8, 512).format, Dense)
    assert checkpoint.vector("model.norm.weight", 512).read().mean() == pytest.approx(1, abs=0.01)
