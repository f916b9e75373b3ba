"""Damaged and hostile files give a clear error: no crash, no huge allocation and no code run."""

import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selfright.models.registry import read_checkpoint
from selfright.protocol.errors import CheckpointError
from selfright.weights.files.pickles import read_pickle
from selfright.weights.gguf.tokenizer import load_tokenizer
from tests.support.wide import fewer
from tests.weights.gguf_files import write_gguf
from tests.weights.support import write_folder

LAYOUTS = ["safetensors", "zip", "legacy", "gguf"]
NAMES = ["lm_head.weight", "model.layers.0.self_attn.q_proj.weight"]
_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", "<|im_end|>"],
    "tokenizer.ggml.token_type": [1, 1, 1, 3],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 3,
    "tokenizer.ggml.add_bos_token": True,
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """For each layout: a file, and its sound contents. Nearly all of each is structure."""
    import torch

    files = {}
    state = {name: torch.ones(2, 2).T for name in NAMES}
    for layout in ("zip", "legacy"):
        folder = tmp_path_factory.mktemp(layout)
        (folder / "config.json").write_text("{}")
        files[layout] = folder / "pytorch_model.bin"
        torch.save(state, files[layout], _use_new_zipfile_serialization=layout == "zip")
    ones = np.ones((2, 2), np.float32)
    folder = write_folder(tmp_path_factory.mktemp("safetensors"), dict.fromkeys(NAMES, ones))
    files["safetensors"] = folder / "model.safetensors"
    tensors = dict.fromkeys(["token_embd.weight", "output.weight", "blk.0.attn_q.weight"], ones)
    tensors["rope_freqs.weight"] = np.ones(8, np.float32)
    metadata = _TOKENIZER | {"{}.attention.key_length": 2}
    files["gguf"] = write_gguf(
        tmp_path_factory.mktemp("gguf") / "a.gguf", tensors, "llama", metadata
    )
    return {layout: (path, path.read_bytes()) for layout, path in files.items()}


def load(path):
    checkpoint = read_checkpoint(path if path.suffix == ".gguf" else path.parent)
    if path.suffix == ".gguf":
        load_tokenizer(path)[0].encode("abba")
    return [checkpoint.matrix(name, 2, 2).decode() for name in NAMES]


def outcome(path, data):
    """The error's message, or None if the damage only changed values."""
    path.write_bytes(data)
    tracemalloc.start()
    try:
        load(path)
        return None
    except CheckpointError as error:
        assert str(path.parent) in str(error)
        assert len(str(error)) < 5000
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20 << 20


_EXTREMES = [b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 8, b"\0\0\0\0\1", b"9" * 12, b"-1"]
_EDITS = st.tuples(
    st.randoms(use_true_random=True),
    st.binary(min_size=1, max_size=4) | st.sampled_from(_EXTREMES),
    st.sampled_from(["overwrite", "overwrite", "insert", "delete"]),
)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=fewer(300))
@given(edits=st.lists(_EDITS, min_size=1, max_size=3))
def test_any_damage_is_survived(samples, layout, edits):
    path, sound = samples[layout]
    data = bytearray(sound)
    for random, patch, action in edits:
        at = random.randrange(len(data))
        end = at if action == "insert" else at + len(patch)
        data[at:end] = b"" if action == "delete" else patch
    outcome(path, bytes(data))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_truncation_is_refused(samples, layout):
    path, sound = samples[layout]
    assert outcome(path, sound) is None
    for size in range(0, len(sound), 7):
        assert outcome(path, sound[:size])


def as_zip(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
        archive.writestr("archive/data/0", bytes(16))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("write", [as_zip, lambda path, data: path.write_bytes(data)])
def test_a_pickle_that_would_run_code_is_refused(write, protocol, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write(tmp_path / "a.bin", pickle.dumps(Payload(), protocol))
    with pytest.raises(CheckpointError, match=r"io\.open'.*never runs"):
        read_pickle(tmp_path / "a.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02Nr\xff\xff\xff\xff.",  # a memo index for which Python would allocate 64 GB
        b"\x80\x02X\xff\xff\xff\xffa.",  # a string of 4 GB
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # a key whose hash would overflow the stack
    ],
    ids=["memo", "string", "nesting"],
)
def test_a_pickle_bomb_is_refused(data, tmp_path):
    as_zip(tmp_path / "a.bin", data)
    with pytest.raises(CheckpointError, match="damaged"):
        read_pickle(tmp_path / "a.bin")


def test_a_tensor_cannot_be_larger_than_its_storage(tmp_path):
    import torch

    saved = io.BytesIO()
    torch.save({"a": torch.zeros(1).expand(1 << 20, 1 << 20)}, saved)
    (tmp_path / "a.bin").write_bytes(saved.getvalue())
    with pytest.raises(CheckpointError, match="'a' is larger than its storage"):
        read_pickle(tmp_path / "a.bin")
