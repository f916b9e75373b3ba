"""The share of decoding spent outside the kernels, and the engine's own time per token by load."""

from __future__ import annotations

import argparse
import os
import time
from statistics import median
from typing import Any, NamedTuple

from benchmarks.options import common_parser, save
from benchmarks.servers import TINY
from benchmarks.subjects import Subject
from benchmarks.workloads import Prompts
from selfright import LLM, SamplingParams

_TINY = TINY | {"vocab_size": 4096}
_LOADS = [(16, 100), (256, 100), (16, 4000), (256, 4000)]  # running, and waiting at the start


class Clocks(NamedTuple):
    """Seconds."""

    wall: float
    front_end: float  # this process's CPU time
    steps: float
    kernels: float


def start(arguments: argparse.Namespace, precision: str, **options: Any) -> LLM:
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    quantization = None if precision == "default" else precision
    return LLM(Subject.named(arguments.model).path, quantization=quantization, **options)


def counter(llm: LLM, name: str) -> float:
    return next(metric.value for metric in llm.get_metrics() if metric.name == name)


def timed(
    llm: LLM, prompts: list[Any], params: SamplingParams, **options: Any
) -> tuple[list[Any], Clocks]:
    """The outputs, and the time that they took."""
    names = ("selfright:step_seconds", "selfright:kernel_seconds")
    before = [counter(llm, name) for name in names]
    wall, cpu = time.perf_counter(), time.process_time()
    outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    spent = [counter(llm, name) - earlier for name, earlier in zip(names, before, strict=True)]
    return outputs, Clocks(wall, cpu, *spent)


def decode_share(arguments: argparse.Namespace, precision: str) -> dict[str, Any]:
    """Against the wall clock, so the socket and the front end count as well."""
    prompts = Prompts(Subject.named(arguments.model).path)
    params = SamplingParams(max_tokens=arguments.tokens, top_p=0.95, ignore_eos=True)
    with start(arguments, precision) as llm:
        rounds = [
            timed(llm, [{"prompt_token_ids": prompts.take(4)}], params)[1]
            for _ in range(arguments.rounds)
        ]
    step = median(clocks.wall for clocks in rounds) / arguments.tokens
    share = median(1 - clocks.kernels / clocks.wall for clocks in rounds)
    print(f"{precision}: {step * 1e3:.1f} ms a token, {share:.1%} of it outside the kernels")
    return {"precision": precision, "token_seconds": step, "outside_share": share}


def per_token(arguments: argparse.Namespace, running: int, waiting: int) -> dict[str, Any]:
    options = {"load_format": "dummy", "hf_overrides": _TINY, "skip_tokenizer_init": True}
    prompts = [
        {"prompt_token_ids": [1, index % 4096, index // 4096, 1]}
        for index in range(running + waiting)
    ]
    params = SamplingParams(max_tokens=arguments.tokens // 4, ignore_eos=True, detokenize=False)
    with start(arguments, "default", max_num_seqs=running, **options) as llm:
        outputs, clocks = timed(llm, prompts, params)
    tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
    worker, front_end = (clocks.steps - clocks.kernels) / tokens, clocks.front_end / tokens
    print(f"{running:7} {waiting:7} {worker * 1e6:9.1f} {front_end * 1e6:12.1f}")
    return {"running": running, "waiting": waiting, "worker": worker, "front_end": front_end}


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--rounds", type=int, default=5, help="of decoding, at each precision")
    parser.add_argument("--tokens", type=int, default=96, help="a round; a quarter under load")
    arguments = parser.parse_args()
    shares = [decode_share(arguments, precision) for precision in arguments.precision]
    print("Microseconds a token outside the kernels, on a tiny random model:")
    print("running waiting    worker    front end")
    loads = [per_token(arguments, *load) for load in _LOADS]
    save({"decode": shares, "loads": loads}, arguments.json)


if __name__ == "__main__":
    main()
