"""Writes GGUF files with the gguf package."""

import json

import gguf
import numpy as np


def write_gguf(path, tensors, architecture="llama", metadata=None, **options):
    """A tensor is an array, or a pair of its bytes and the name of its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    defaults = {"{}.embedding_length": 64, "{}.attention.head_count": 2}
    for key, value in (defaults | (metadata or {})).items():
        kind = gguf.GGUFValueType.get_type(value)
        if kind == gguf.GGUFValueType.INT32 and value >= 0:  # as llama.cpp wants a count
            kind = gguf.GGUFValueType.UINT32
        writer.add_key_value(key.format(architecture), value, kind)
    for name, tensor in ({"token_embd.weight": np.zeros((4, 64), np.float16)} | tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_level_metadata(folder, pre):
    """A tokenizer.json's vocabulary, as llama.cpp's converter stores it."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    model, special = saved["model"], {token["id"] for token in saved["added_tokens"]}
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*tokens, f"[PAD{len(tokens)}]"],
        "tokenizer.ggml.token_type": [3 if i in special else 1 for i in range(len(tokens))] + [5],
        "tokenizer.ggml.merges": [
            m if isinstance(m, str) else " ".join(m) for m in model["merges"]
        ],
    }
