"""The models that are measured, each in the files that both engines need."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import llama_cpp
from benchmarks.workspace import CACHE, making, shared_file
from selfright.weights.dummy import DummyWeights
from selfright.weights.hub.resolution import resolve

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RANDOM_1B = "llama-3.2-1b-random"
# Each of our precisions, and the peer's format that it is set against.
PEER_FORMATS = {"default": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path  # what Selfright serves

    @classmethod
    def named(cls, model: str) -> Subject:
        if model != RANDOM_1B:
            return cls(Path(model).name, resolve(model))
        subject = cls(model, _gguf_path(model, "BF16"))
        if not subject.path.exists():
            config = shared_file("data/configs/meta-llama--Llama-3.2-1B-Instruct.json")
            with making(subject.path) as partial:
                _write_random_llama(json.loads(config.read_text()), partial)
        return subject

    def gguf(self, kind: str, build: str = "native") -> Path:
        """The peer's file, which its own tools make on first use."""
        path = _gguf_path(self.name, kind)
        if not path.exists():
            if kind == "BF16":
                llama_cpp.convert(self.path, path)
            else:
                llama_cpp.quantize(self.gguf("BF16"), path, kind, build)
        return path


def _gguf_path(name: str, kind: str) -> Path:
    return CACHE / "models" / f"{name}-{kind}.gguf"


def _write_random_llama(config: dict[str, Any], path: Path) -> None:
    """Gaussian weights with Llama 3's real vocabulary. Both engines serve this one file."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = config["num_key_value_heads"] * config["head_dim"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = gguf.GGUFReader(llama_cpp.source() / "models" / "ggml-vocab-llama-bpe.gguf")
    for key, field in vocabulary.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)

    layer = {
        "attn_norm": (hidden,),
        "attn_q": (hidden, hidden),
        "attn_k": (kv, hidden),
        "attn_v": (kv, hidden),
        "attn_output": (hidden, hidden),
        "ffn_norm": (hidden,),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner, hidden),
        "ffn_down": (hidden, inner),
    }
    shapes = {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        dtype = np.dtype(np.float32 if is_norm else np.uint16)
        kind = gguf.GGMLQuantizationType["F32" if is_norm else "BF16"]
        size = int(np.prod(shape)) * dtype.itemsize
        writer.add_tensor_info(f"{name}.weight", shape, dtype, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    weights = DummyWeights(config)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.write_tensor_data(weights.vector(f"{name}.weight", *shape).read())
        else:
            writer.write_tensor_data(weights.matrix(name, *shape, False).read(0, shape[0]).values)
    writer.close()
