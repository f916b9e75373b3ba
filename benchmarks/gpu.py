"""The CUDA back end's speed on a Llama 3.1 8B shape with random weights, against the GPU's limit.

It drives the back end directly, with steps overlapped as the engine overlaps them.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from selfright.backends import create_backend
from selfright.backends.interface import BackendOptions, Batch, Draw
from selfright.config import EngineConfig
from selfright.models.registry import build_model
from selfright.weights.checkpoint import Checkpoint

SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,  # so that a decode step reads every weight
}
# (sequences, tokens in the cache, new tokens a step)
WORKLOADS = {
    "prefill": (1, 0, 2048),
    "decode": (1, 16, 1),
    "batch": (64, 128, 1),
    "deep": (1, 8000, 1),
}
_PAGE = BackendOptions.page_size


def bandwidth() -> float:
    """Bytes a second, in reading 2 GiB."""
    values, rates = torch.ones(1 << 29, device="cuda"), []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        values.sum().item()
        rates.append(values.nbytes / (time.perf_counter() - start))
    return max(rates)


def seconds_a_step(
    program: Any, vocabulary: int, workload: tuple[int, int, int], steps: int
) -> float:
    sequences, cached, new = workload
    starts = np.arange(sequences + 1, dtype=np.int32) * new
    pages = np.arange(sequences * -(-(cached + new) // _PAGE), dtype=np.int32).reshape(
        sequences, -1
    )
    tokens = np.arange(sequences * new, dtype=np.int32) % vocabulary
    batch = Batch(tokens, starts, np.full(sequences, cached, np.int32), pages, starts[1:] - 1)
    draws = [Draw(row, vocabulary, 0.5, 1.0, top_p=0.95) for row in range(sequences)]
    program.run(batch)  # compiles and captures
    program.sample(draws)
    start, waits = time.perf_counter(), []
    for _ in range(steps):
        program.run(batch)
        waits.append(program.start_sample(draws))
        if len(waits) > 1:
            waits.pop(0)()
    waits[0]()
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=json.loads, default={}, help="changes to the config")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE | arguments.shape))
        checkpoint = Checkpoint(Path(folder), "dummy")
        model = build_model(checkpoint, EngineConfig(model=folder, load_format="dummy"), 8192)
    backend = create_backend("cuda", BackendOptions())
    program = backend.record(model.forward, 2048, 64)
    backend.load()
    backend.allocate_cache(1024, 0)
    footprint = backend.footprint()
    limit = bandwidth() if torch.cuda.is_available() else float("nan")

    print(
        f"{backend.isa}: {limit / 1e9:.0f} GB/s; {footprint.weight_bytes / 1e9:.2f} GB of weights"
    )
    for name in arguments.workloads:
        sequences, cached, new = workload = WORKLOADS[name]
        seconds = median(
            seconds_a_step(program, model.vocab_size, workload, arguments.steps)
            for _ in range(arguments.rounds)
        )
        read = footprint.weight_bytes + sequences * cached * footprint.page_bytes / _PAGE
        share = f", {read / seconds / limit:.0%} of the bandwidth limit" if new == 1 else ""
        print(f"{name}: {sequences * new / seconds:,.1f} tokens/s{share}")


if __name__ == "__main__":
    main()
