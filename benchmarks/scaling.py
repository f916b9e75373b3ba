"""Prefill on one-thread replicas, ranks and stages, against as many times one thread.

The model has the Qwen3-0.6B shape and random weights. Rounds alternate between the forms.
"""

from __future__ import annotations

import argparse
import os
import random
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.options import save
from benchmarks.workspace import shared_file
from selfright import LLM, SamplingParams

_FORMS = {
    "replicas": "data_parallel_size",
    "ranks": "tensor_parallel_size",
    "stages": "pipeline_parallel_size",
}


def prefill_rate(llm: LLM, prompts: int, length: int) -> float:
    requests = [
        {"prompt_token_ids": [random.randrange(1000, 50000) for _ in range(length)]}
        for _ in range(prompts)
    ]
    started = time.perf_counter()
    llm.generate(requests, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    return prompts * length / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2, help="replicas, ranks and stages")
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, help="fewer than the model's 28, for a quick look")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    size = arguments.size

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.copyfile(shared_file("data/configs/Qwen--Qwen3-0.6B.json"), folder / "config.json")

        def start(**form: int) -> LLM:
            llm = LLM(
                folder,
                load_format="dummy",
                hf_overrides={"num_hidden_layers": arguments.layers} if arguments.layers else {},
                skip_tokenizer_init=True,
                max_model_len=arguments.prompt + 1,
                enable_prefix_caching=False,
                **form,
            )
            return stack.enter_context(llm)

        engines = {"one thread": start()}
        engines |= {name: start(**{option: size}) for name, option in _FORMS.items()}
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(arguments.rounds):
            for name, llm in engines.items():
                # Each engine's steps hold one prompt, so none gains by a larger batch.
                prompts = size if name == "replicas" else 1
                rates[name].append(prefill_rate(llm, prompts, arguments.prompt))

    results = {name: {"rounds": found, "rate": median(found)} for name, found in rates.items()}
    single = median(rates["one thread"])
    print(f"one thread: {single:,.1f} tokens/s")
    for name in _FORMS:
        rate = median(rates[name])
        print(
            f"{size} {name}: {rate:,.1f} tokens/s, {rate / single / size:.0%} of {size} times one"
        )
    save(results, arguments.json)


if __name__ == "__main__":
    main()
