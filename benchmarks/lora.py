"""The batch workload's throughput with adapters mixed in, against the base model alone."""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.engine_overhead import start, timed
from benchmarks.options import common_parser, save
from benchmarks.subjects import Subject
from benchmarks.workloads import WORKLOADS, Prompts
from selfright import SamplingParams
from selfright.lora.request import LoRARequest
from selfright.weights.folder import read_tensors

_BATCH = WORKLOADS["batch"]
_LINEAR = re.compile(r"(?!.*(visual|experts|kv_b))(.*\.\d+\..*(proj\w*|fc\d?|c_attn))\.weight")


def write_adapter(base: Path, folder: Path, rank: int, seed: int, gain: float = 0.1) -> Path:
    """Random float32 updates, as PEFT saves them, to every linear layer that can take one."""
    from safetensors.numpy import save_file

    random, tensors = np.random.default_rng(seed), {}
    for file in sorted(base.glob("*.safetensors")):
        for tensor in read_tensors(file):
            if found := _LINEAR.fullmatch(tensor.name):
                outputs, inputs = tensor.shape[:: -1 if ".c_" in tensor.name else 1]  # GPT-2's way
                for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = random.normal(0, (gain / shape[1]) ** 0.5, shape).astype(np.float32)
                    tensors[f"base_model.model.{found[2]}.lora_{half}.weight"] = values
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def measure(arguments: argparse.Namespace, precision: str, adapters: list[Any]) -> dict[str, Any]:
    text = Prompts(Subject.named(arguments.model).path)
    params = SamplingParams(max_tokens=arguments.tokens, top_p=0.95, seed=0, ignore_eos=True)
    mixes = {
        "base": [None] * _BATCH.clients,
        "mixed": [
            [None, *adapters][index % (len(adapters) + 1)] for index in range(_BATCH.clients)
        ],
    }
    options = {"enable_lora": True, "max_loras": len(adapters), "max_lora_rank": arguments.rank}
    rates: dict[str, list[float]] = {name: [] for name in mixes}
    with start(arguments, precision, **options) as llm:
        loading = [{"prompt_token_ids": [1]}] * len(adapters)
        timed(llm, loading, SamplingParams(max_tokens=1), lora_request=adapters)
        for index in range(arguments.rounds):
            prompts = [{"prompt_token_ids": text.take(arguments.tokens)} for _ in mixes["base"]]
            replies = {}
            for name in sorted(mixes, reverse=bool(index % 2)):
                llm.reset_prefix_cache()
                outputs, clocks = timed(llm, prompts, params, lora_request=mixes[name])
                rates[name].append(len(prompts) * arguments.tokens / clocks.wall)
                replies[name] = [output.outputs[0].token_ids for output in outputs]
            if replies["base"][0] != replies["mixed"][0] or replies["base"] == replies["mixed"]:
                sys.exit("Adapters changed the base model's reply, or changed no reply at all.")
    row = {name: median(values) for name, values in rates.items()}
    row["share"] = median(m / b for m, b in zip(rates["mixed"], rates["base"], strict=True))
    print(
        f"{precision}: {row['base']:.1f} tokens/s alone, and {row['mixed']:.1f} "
        f"({row['share']:.0%}) mixed with {len(adapters)} adapters of rank {arguments.rank}"
    )
    return {"precision": precision, **row}


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument(
        "--adapters", type=int, default=3, help="that share the batch with the base"
    )
    parser.add_argument("--rank", type=int, default=16, help="of each")
    parser.add_argument("--rounds", type=int, default=3, help="mixed, and with the base alone")
    parser.add_argument("--tokens", type=int, default=_BATCH.output, help="in, and as many out")
    arguments = parser.parse_args()
    base = Subject.named(arguments.model).path
    with tempfile.TemporaryDirectory() as scratch:
        adapters = [
            LoRARequest(
                f"{n}", n, str(write_adapter(base, Path(scratch, f"{n}"), arguments.rank, n))
            )
            for n in range(1, arguments.adapters + 1)
        ]
        results = [measure(arguments, precision, adapters) for precision in arguments.precision]
    save({"results": results}, arguments.json)


if __name__ == "__main__":
    main()
