"""`bench latency` and `bench throughput`, which run the model in this process's own engine."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from tqdm import tqdm

from selfright.api.llm import LLM
from selfright.arguments import values
from selfright.arguments.engine_args import EngineArgs
from selfright.arguments.flags import Flag
from selfright.arguments.parser import parse_command_line
from selfright.bench import datasets, report
from selfright.bench.datasets import COUNT, POSITIVE
from selfright.outputs import RequestOutput
from selfright.protocol.errors import ConfigError, RequestFailedError
from selfright.sampling_params import SamplingParams

_RANKS = (90, 99)
_SHARED_FLAGS = (
    Flag("n", POSITIVE, 1, "sequences for each prompt"),
    Flag("disable_detokenize", values.switch, False, "leave out the cost of making text"),
    *report.FLAGS,
)
_LATENCY_FLAGS = (
    Flag("input_len", POSITIVE, 32, "tokens in each prompt"),
    Flag("output_len", POSITIVE, 128, "tokens to generate"),
    Flag("batch_size", POSITIVE, 8, "prompts in each batch"),
    Flag("num_iters_warmup", COUNT, 10, "batches to run first"),
    Flag("num_iters", POSITIVE, 30, "batches to time"),
    *_SHARED_FLAGS,
)
_THROUGHPUT_FLAGS = (*datasets.FLAGS, Flag("backend", values.choice("vllm", "selfright")))


def latency(argv: list[str]) -> int:
    """Time one batch of requests from end to end."""
    args, options = _parse(argv, "latency", latency.__doc__, _LATENCY_FLAGS)
    chance = random.Random(args.seed)
    seconds, outputs = [], []
    with _start(args) as llm:
        vocabulary = range(min(llm.get_tokenizer().vocab_limit, 10_000))
        for index in tqdm(range(-options.num_iters_warmup, options.num_iters), disable=None):
            # Fresh prompts each time, or the prefix cache would do the prefill.
            prompts = [
                (chance.choices(vocabulary, k=options.input_len), options.output_len)
                for _ in range(options.batch_size)
            ]
            elapsed, batch = _run(llm, prompts, options, progress=False)
            if index >= 0:
                seconds.append(elapsed)
                outputs += batch
    percentiles = {rank: float(np.percentile(seconds, rank)) for rank in (10, 25, 50, 75, 90, 99)}
    results = report.Report(f"Latency of {args.model}", latencies=seconds, percentiles=percentiles)
    results.add("avg_latency", "Mean latency of a batch (s)", sum(seconds) / len(seconds))
    _finish(results, sum(seconds), outputs, options)
    return 0


def throughput(argv: list[str]) -> int:
    """Time many requests that all arrive at once."""
    args, options = _parse(
        argv, "throughput", throughput.__doc__, _THROUGHPUT_FLAGS + _SHARED_FLAGS
    )
    with _start(args) as llm:
        samples = datasets.make_samples(options, llm.get_tokenizer(), args.seed or 0)
        prompts = [(sample.tokens, sample.output_len) for sample in samples]
        seconds, outputs = _run(llm, prompts, options, progress=True)
    tokens = sum(len(prompt) + options.n * length for prompt, length in prompts)
    results = report.Report(
        f"Throughput of {args.model}",
        elapsed_time=seconds,
        total_num_tokens=tokens,
        requests_per_second=len(prompts) / seconds,
        tokens_per_second=tokens / seconds,
    )
    results.add("num_requests", "Requests", len(prompts))
    _finish(results, seconds, outputs, options)
    return 0


def _parse(
    argv: list[str], name: str, purpose: str | None, flags: Sequence[Flag]
) -> tuple[EngineArgs, SimpleNamespace]:
    args, given = parse_command_line(argv, f"selfright bench {name}", purpose or "", flags)
    report.check_writable(given["output_json"], given["plot"])
    return args, SimpleNamespace(**given)


def _start(args: EngineArgs) -> LLM:
    args.disable_log_stats = True
    return LLM.from_engine_args(args)


def _run(
    llm: LLM, prompts: list[tuple[list[int], int]], options: SimpleNamespace, progress: bool
) -> tuple[float, list[RequestOutput]]:
    """`prompts` pairs each prompt's tokens with the number to generate."""
    detokenize = not options.disable_detokenize
    params = [
        SamplingParams(n=options.n, max_tokens=length, ignore_eos=True, detokenize=detokenize)
        for _, length in prompts
    ]
    inputs: list[Any] = [{"prompt_token_ids": tokens} for tokens, _ in prompts]
    start = time.perf_counter()
    outputs = llm.generate(inputs, params, use_tqdm=progress)
    seconds = time.perf_counter() - start
    for (tokens, length), output in zip(prompts, outputs, strict=True):
        for choice in output.outputs:
            if choice.finish_reason == "error":
                raise RequestFailedError(f"A request failed: {choice.stop_reason}")
            if len(choice.token_ids) < length:
                raise ConfigError(
                    f"A prompt of {len(tokens)} tokens and {length} more do not fit the context. "
                    "Raise --max-model-len, or lower --input-len or --output-len."
                )
    return seconds, outputs


def _finish(
    results: report.Report, seconds: float, outputs: list[RequestOutput], options: SimpleNamespace
) -> None:
    inputs = sum(len(output.prompt_token_ids or ()) for output in outputs)
    generated = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    results.add_rates(seconds, len(outputs), inputs, generated)
    timed = [(o.metrics, len(o.outputs[0].token_ids) - 1) for o in outputs if o.metrics]
    first = [metrics.first_token_latency for metrics, _ in timed]
    rest = [(m.last_token_ts - m.first_token_ts, gaps) for m, gaps in timed]
    results.add_times("ttft", first, _RANKS)
    results.add_times("tpot", [span / gaps for span, gaps in rest if gaps], _RANKS)
    results.add_times("e2el", [a + b for a, (b, _) in zip(first, rest, strict=True)], _RANKS)
    results.publish(options.output_json, options.plot)
