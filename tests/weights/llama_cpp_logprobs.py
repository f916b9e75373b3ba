"""Seeded GGUF files with every tensor type, and a recording of llama.cpp's logprobs on them.

The recording is from conda-forge's llama.cpp 9222. To make it again:

    python -m tests.weights.llama_cpp_logprobs path/to/llama-server
"""

import itertools
import json
import re
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.servers import Server
from benchmarks.workspace import run
from tests.weights.gguf_files import write_gguf

RECORDED = Path(__file__).with_suffix(".json")
ARCHITECTURES = ("llama", "qwen3")  # which pair the rope's dimensions differently
TOKENS = [(37 * index * index + 11) % 125 + 3 for index in range(48)]
LENGTHS = (1, 2, 9, 17, 33, 48)  # of the prompts, each a prefix of TOKENS
_TYPES = ("Q4_K", "Q6_K", "Q8_0", "Q5_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "F16", "BF16", "F32")
# The gguf package cannot write these. Where a block's scales start, and scales that give random
# blocks a mean near 0 and a deviation near 1.
_K_SCALES = {"Q4_K": (0, [4e-3, 3e-2]), "Q5_K": (0, [2e-3, 3.1e-2]), "Q6_K": (208, [7e-4])}


def _matrix(random, outputs, kind, gain=1):
    number, deviation = gguf.GGMLQuantizationType[kind], gain / 16
    if kind not in _K_SCALES:
        weights = random.normal(0, deviation, (outputs, 256)).astype(np.float32)
        return gguf.quantize(weights, number), kind
    blocks = random.randint(0, 256, (outputs, gguf.GGML_QUANT_SIZES[number][1]), np.uint8)
    start, scales = _K_SCALES[kind]
    scales = (np.array(scales) * deviation).astype(np.float16).view(np.uint8)
    blocks[:, start : start + len(scales)] = scales
    return blocks, kind


def write_model(path, architecture):
    random, kinds = np.random.RandomState(0), itertools.cycle(_TYPES)  # whose numbers never change
    matrices = {"attn_q": 256, "attn_k": 128, "attn_v": 128, "attn_output": 256}
    matrices |= {"ffn_gate": 256, "ffn_up": 256, "ffn_down": 256}
    norms = {"attn_norm": 256, "ffn_norm": 256}
    norms |= {"attn_q_norm": 64, "attn_k_norm": 64} if architecture == "qwen3" else {}
    tensors = {"token_embd": _matrix(random, 128, "Q4_K", gain=16)}
    tensors |= {"output": _matrix(random, 128, "Q6_K", gain=2), "output_norm": np.ones(256, "f4")}
    for layer in ("blk.0", "blk.1"):
        for name, outputs in matrices.items():
            tensors[f"{layer}.{name}"] = _matrix(random, outputs, next(kinds))
        for name, size in norms.items():
            tensors[f"{layer}.{name}"] = random.normal(1, 0.2, size).astype(np.float32)
    metadata = {
        "{}.block_count": 2,
        "{}.embedding_length": 256,
        "{}.feed_forward_length": 256,
        "{}.context_length": 256,
        "{}.attention.head_count": 4,
        "{}.attention.head_count_kv": 2,
        "{}.attention.layer_norm_rms_epsilon": 1e-5,
        "{}.rope.freq_base": 300.0,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"t{token}" for token in range(128)],
    }
    tensors = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    return write_gguf(path, tensors, architecture, metadata)


def _top_logprobs(server, length):
    body = {"prompt": TOKENS[:length], "n_predict": 1, "n_probs": 5, "cache_prompt": False}
    with server.send("/completion", json.dumps(body)) as response:
        (step,) = json.load(response)["completion_probabilities"]
    return {each["id"]: round(each["logprob"], 4) for each in step["top_logprobs"]}


def record(program):
    recorded = {"llama.cpp": re.search("version: (.*)", run(program, "--version"))[1]}
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            path = write_model(Path(folder, "a.gguf"), architecture)
            command = [program, "-m", str(path), "-t", "1", "-fa", "off", "--offline"]
            with Server("llama.cpp", command) as server:
                server.wait()
                recorded[architecture] = {n: _top_logprobs(server, n) for n in LENGTHS}
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
