"""Adapters as peft saves them against the weights that it merges, and shards of any matrix."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from selfright.ops.matrices import Affine, Dense, Fp8, Matrix, Rows
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from selfright.weights.lora.adapter import LoraAdapter
from tests.support.checkpoints import random_checkpoint
from tests.weights.support import decode_in_pieces

Q = "model.layers.1.self_attn.q_proj"
SAVED_Q = f"base_model.model.{Q}"


def save_adapter(family, folder, safe=True, **settings):
    """Returns what peft would add to each module's weight."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(random_checkpoint(family), dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder, safe_serialization=safe)
    layers = {name: layer for name, layer in base.named_modules() if hasattr(layer, "lora_A")}
    return {name: m.get_delta_weight("default").detach().numpy() for name, m in layers.items()}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 5}}
    targets = ["q_proj", "v_proj", "down_proj"]
    return folder, save_adapter("llama", folder, r=4, target_modules=targets, **patterns)


def update(adapter, matrix):
    down, up = adapter.update_for(matrix)
    return up @ down


def load(folder, deltas, max_rank=4):
    base = Checkpoint(random_checkpoint("llama"))
    adapter = LoraAdapter(folder, base, max_rank)
    for name, delta in deltas.items():
        matrix = base.matrix(f"{name}.weight", *delta.shape)
        np.testing.assert_allclose(update(adapter, matrix), delta, atol=1e-6)
    adapter.check_all_used()
    return adapter, base


def test_updates_are_pefts_and_follow_slices_and_shards(llama):
    adapter, base = load(*llama)
    assert adapter.rank == 4
    assert adapter.update_for(base.matrix("model.layers.0.mlp.up_proj.weight", 256, 128)) is None
    order = np.array([5, 0, 9], np.int32)
    part = base.matrix(f"{Q}.weight", 128, 128).slice(32, 96).columns(16, 80).take(order, "x")
    expected = llama[1][Q][32:96, 16:80][order][1:, 16:32]
    np.testing.assert_allclose(
        update(adapter, part.slice(1, 3).columns(16, 32)), expected, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore")
def test_a_pickled_rslora_adapter_on_transposed_layers_and_a_tied_head(tmp_path):
    settings = {"r": 4, "use_rslora": True, "target_modules": ["c_attn", "lm_head"]}
    deltas = save_adapter("gpt2", tmp_path, safe=False, **settings)
    adapter = LoraAdapter(tmp_path, None, 4)
    # The published GPT-2 has no "transformer." before its names.
    attention = Matrix("h.1.attn.c_attn.weight", 384, 128, Dense("float32"), None)
    head = Checkpoint(random_checkpoint("gpt2")).matrix("transformer.wte.weight", 512, 128)
    expected = deltas["transformer.h.1.attn.c_attn"].T
    np.testing.assert_allclose(update(adapter, attention), expected, atol=1e-6)
    np.testing.assert_allclose(update(adapter, head), deltas["lm_head"], atol=1e-6)
    adapter.check_all_used(sharded=True)
    with pytest.raises(CheckpointError, match=r"changes transformer\.h\.0\.attn\.c_attn"):
        adapter.check_all_used()


def _copy_q(tensors, module):
    for half in "AB":
        tensors[f"{module}.lora_{half}.weight"] = tensors[f"{SAVED_Q}.lora_{half}.weight"].copy()


def _narrow(tensors, rows, columns):
    name = f"{SAVED_Q}.lora_A.weight"
    tensors[name] = tensors[name][:rows, :columns].copy()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda c, t: c.update(use_dora=True), "sets use_dora"),
        (lambda c, t: c.update(peft_type="IA3"), "'IA3'"),
        (lambda c, t: c.update(init_lora_weights="pissa_niter_4"), "needs an altered base"),
        (lambda c, t: c.update(lora_alpha="big"), "lora_alpha"),
        (lambda c, t: c.update(alpha_pattern={"(a+)+b": 1}), "more than a name"),
        (lambda c, t: t.clear(), "no tensors"),
        (lambda c, t: t.pop(f"{SAVED_Q}.lora_B.weight"), "lacks a lora_A and a lora_B"),
        (lambda c, t: _narrow(t, 3, 128), "of one rank"),
        (
            lambda c, t: _narrow(t, 4, 64),
            r"q_proj is \[128, 64\], the base's \[128, 128\].*trained",
        ),
        (lambda c, t: t[f"{SAVED_Q}.lora_B.weight"].fill(np.nan), "NaN"),
        (lambda c, t: t.update({"model.norm.weight": np.ones(128)}), "'model.norm.weight'"),
        (lambda c, t: _copy_q(t, "model.layers.2.q"), "layer 2, and the base has 2"),
        (lambda c, t: _copy_q(t, "model.layers.1.c_attn"), "c_attn, which the base lacks"),
        (lambda c, t: _copy_q(t, "model.visual.blocks.0.qkv"), "language model's"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(llama, change, reason, tmp_path):
    config = json.loads((llama[0] / "adapter_config.json").read_text())
    tensors = load_file(llama[0] / "adapter_model.safetensors")
    change(config, tensors)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=reason):
        load(tmp_path, llama[1])


def test_rank_files_and_fingerprint(llama, tmp_path):
    with pytest.raises(CheckpointError, match="rank is 4, and --max-lora-rank is 3"):
        load(*llama, max_rank=3)
    with pytest.raises(CheckpointError, match="not a PEFT adapter"):
        LoraAdapter(tmp_path, None, 4)
    copy = shutil.copytree(llama[0], tmp_path / "copy")
    assert LoraAdapter(copy, None, 4).fingerprint == LoraAdapter(llama[0], None, 4).fingerprint
    (copy / "adapter_config.json").write_text('{"lora_alpha": 1}')
    assert LoraAdapter(copy, None, 4).fingerprint != LoraAdapter(llama[0], None, 4).fingerprint


@pytest.mark.parametrize(
    ("format", "cut", "expected"),
    [
        (Dense("bfloat16"), (5, 77), Dense("bfloat16")),
        (Affine(4, 64, True), (64, 192), Affine(4, 64, True)),
        (Affine(4, 64), (96, 192), Affine(4, 32)),
        (Affine(8, 200), (100, 200), Affine(8, 100)),
        (Fp8(128), (128, 200), Fp8(72)),
        (Fp8(64), (0, 100), Fp8(64)),
        (Affine(4, 64), (100, 200), Dense("float32")),
        ("act-order", (64, 128), Dense("float32")),
    ],
)
def test_columns_keep_every_weight_and_where_they_can_its_width(format, cut, expected):
    random = np.random.default_rng(0)
    order = random.permutation(200).astype(np.int32)
    format, input_order = (
        (Affine(4, 64), lambda: order) if format == "act-order" else (format, None)
    )
    dtype = np.uint16 if isinstance(format, Dense) else np.uint8
    parts = [random.integers(1, 16, (20, 200), dtype)]
    if not isinstance(format, Dense):
        parts.append(random.integers(1, 99, (20, -(-200 // format.group))).astype(np.float32))
    if isinstance(format, Affine):
        parts.append(parts[1] * -3)
    whole = Matrix("x", 20, 200, format, lambda a, b: Rows(*(p[a:b] for p in parts)), input_order)
    shard = whole.columns(*cut)
    assert shard.format == expected
    assert np.array_equal(decode_in_pieces(shard), whole.decode()[:, slice(*cut)])
