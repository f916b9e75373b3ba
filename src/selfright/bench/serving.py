"""`bench serve`, which measures any OpenAI-compatible server from outside."""

from __future__ import annotations

import math
import os
import re
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

from selfright.arguments import secrets, values
from selfright.arguments.flags import Flag
from selfright.arguments.parser import ArgumentParser
from selfright.arguments.values import Kind
from selfright.bench import datasets, report
from selfright.bench.load import MAX_CONCURRENCY, Timing, arrival_times, run_load, time_request
from selfright.bench.openai_client import OpenAIClient
from selfright.protocol.errors import CheckpointError, ConfigError, RequestFailedError
from selfright.system.host import allow_open_files
from selfright.system.streams import printable
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.weights.hub.resolution import resolve


def _listed(kind: Kind) -> Kind:
    def read(text: Any) -> list[Any]:
        return [kind.read(word) for word in text.split(",")]

    return Kind(read, f"a list with commas, each {kind.expected}", "A,B")


def _goals(pairs: Any) -> dict[str, float]:
    metric, number = values.choice("ttft", "tpot", "e2el").read, values.number.read
    return {metric(name): number(ms) / 1000 for name, ms in (pair.split(":") for pair in pairs)}


def _pairs(pairs: Any) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in pairs)


_RATE = values.number.between(1e-6)
_SAMPLING = (
    *(
        Flag(name, values.number, None, "sent if given")
        for name in ("temperature", "top_p", "min_p")
    ),
    Flag("top_k", values.integer, None, "sent if given"),
)
_FLAGS = (
    Flag("backend", values.choice("openai", "vllm", "openai-chat"), "openai", "the wire format"),
    Flag("base_url", values.text, None, "the server, in place of --host and --port"),
    Flag("host", values.text, "127.0.0.1", "the server's host"),
    Flag("port", values.integer.between(1, 65535), 8000, "the server's port"),
    Flag("endpoint", values.text, None, "default: /v1/completions, or /v1/chat/completions"),
    Flag("api_key", values.text, None, "default: VLLM_API_KEY"),
    Flag("model", values.text, None, "default: the first that the server lists"),
    Flag("served_model_name", values.text, None, "the name to send, if it is not --model"),
    Flag("tokenizer", values.path, None, "a hub name or folder (default: the model's)"),
    Flag("trust_remote_code", values.switch, False, "accepted; no checkpoint's code ever runs"),
    *datasets.FLAGS,
    Flag("seed", values.integer, 0, "of the prompts and their arrival times"),
    Flag("request_rate", _RATE.or_words(inf=math.inf), math.inf, "requests a second"),
    Flag("burstiness", _RATE, 1.0, "1 gives Poisson arrivals, and less gives bursts"),
    Flag("max_concurrency", values.size.between(1, MAX_CONCURRENCY), MAX_CONCURRENCY, "streams"),
    Flag("num_warmups", datasets.COUNT, 0, "requests to send first, untimed"),
    Flag("ready_check_timeout_sec", values.number.between(0), 0, "wait this long for the server"),
    Flag("ignore_eos", values.switch, None, "default: on for random prompts"),
    *_SAMPLING,
    Flag("extra_body", values.json_object, {}, "more fields for each request"),
    Flag("percentile_metrics", _listed(values.choice(*report.TIMES)), [*report.TIMES], "to show"),
    Flag("metric_percentiles", _listed(values.number.between(0, 100)), [90, 99], "to show"),
    Flag("goodput", Kind(_goals, "like ttft:500 tpot:50", "NAME:MS", "many"), {}, "time limits"),
    Flag("disable_tqdm", values.switch, False, "show no progress bar"),
    Flag("save_result", values.switch, False, "write JSON in --result-dir"),
    Flag("save_detailed", values.switch, False, "add each request's times to the JSON"),
    Flag("result_dir", values.path, ".", "where --save-result writes"),
    Flag("result_filename", values.path, None, "default: made from the label, model and time"),
    Flag("label", values.text, None, "names the run (default: the backend)"),
    Flag("metadata", Kind(_pairs, "like key=value", "KEY=VALUE", "many"), {}, "kept in the JSON"),
    *report.FLAGS,
)


def serve(argv: list[str]) -> int:
    """Send a running server requests, and time its streams."""
    parser = ArgumentParser(prog="selfright bench serve", description=serve.__doc__)
    for flag in _FLAGS:
        flag.add_to(parser)
    given = parser.parse(argv)
    options = SimpleNamespace(**{flag.name: flag.read(given.get(flag.name)) for flag in _FLAGS})

    host = f"[{options.host}]" if ":" in options.host else options.host
    key = secrets.clients_key(options.api_key)
    url = (options.base_url or f"http://{host}:{options.port}").rstrip("/").removesuffix("/v1")
    client = OpenAIClient(url, key, "--base-url", root="")
    name, tokenizer = _find_model(client, options)
    results = report.Report(f"Serving {printable(name)}", **_facts(options, name))
    json_path = _json_path(options, results.results)
    report.check_writable(json_path, options.plot)

    warmups, options.num_prompts = options.num_warmups, options.num_prompts + options.num_warmups
    samples = datasets.make_samples(options, tokenizer, options.seed)
    chat = "chat/" if options.backend == "openai-chat" else ""
    route = options.endpoint or f"/v1/{chat}completions"
    send = partial(time_request, client, route, _body(options, name))
    allow_open_files(2 * MAX_CONCURRENCY)
    run_load(send, samples[:warmups], [0.0] * warmups, options.max_concurrency, progress=False)
    samples = samples[warmups:]
    arrivals = arrival_times(len(samples), options.request_rate, options.burstiness, options.seed)
    seconds, timings = run_load(
        send, samples, arrivals, options.max_concurrency, not options.disable_tqdm
    )
    _summarise(results, seconds, timings, options)
    results.publish(json_path, options.plot)
    if errors := [timing.error for timing in timings if timing.error]:
        raise RequestFailedError(f"{len(errors)} of {len(timings)} requests failed. {errors[0]}")
    return 0


def _find_model(client: OpenAIClient, options: SimpleNamespace) -> tuple[str, Tokenizer]:
    """The name to send, and the tokenizer that makes prompts of the wanted length."""
    deadline = time.monotonic() + options.ready_check_timeout_sec
    while True:
        try:
            listed = client.models("/v1/models")
            break
        except RequestFailedError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.5)
    name = options.served_model_name or options.model or next(iter(listed))
    source = options.tokenizer or listed.get(options.model or name) or options.model or name
    try:
        return name, Tokenizer.load(resolve(source, weights=False))
    except CheckpointError as error:
        raise ConfigError(f"{error} Name the model's tokenizer with --tokenizer.") from None


def _body(options: SimpleNamespace, name: str) -> dict[str, Any]:
    ignore_eos = options.ignore_eos
    if ignore_eos is None:
        ignore_eos = options.dataset_name == "random"
    body = {"model": name, "ignore_eos": ignore_eos or None}
    body |= {flag.name: getattr(options, flag.name) for flag in _SAMPLING}
    body = {key: value for key, value in body.items() if value is not None}
    return {**body, **options.extra_body}


def _facts(options: SimpleNamespace, name: str) -> dict[str, Any]:
    kept = ("backend", "num_prompts", "burstiness", "max_concurrency")
    return {
        **options.metadata,
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "label": options.label or options.backend,
        "model_id": name,
        "request_rate": "inf" if math.isinf(options.request_rate) else options.request_rate,
        **{key: getattr(options, key) for key in kept},
    }


def _json_path(options: SimpleNamespace, facts: dict[str, Any]) -> str | None:
    named: str | None = options.output_json
    if named or not (options.save_result or options.result_filename):
        return named
    made = re.sub(r"[^\w.-]", "-", "{label}-{request_rate}qps-{model_id}-{date}".format(**facts))
    return os.path.join(options.result_dir, options.result_filename or f"{made}.json")


def _summarise(
    results: report.Report, seconds: float, timings: list[Timing], options: SimpleNamespace
) -> None:
    done = [timing for timing in timings if not timing.error]
    results.add("completed", "Successful requests", len(done))
    results.add("failed", "Failed requests", len(timings) - len(done))
    inputs, outputs = sum(t.input_tokens for t in done), sum(t.output_tokens for t in done)
    results.add_rates(seconds, len(done), inputs, outputs)
    results.add("cached_input_tokens", "Input tokens found cached", sum(t.cached for t in done))
    if goals := options.goodput.items():
        good = sum(all(max(t.times(m), default=0) <= goal for m, goal in goals) for t in done)
        results.add("request_goodput", "Requests/s within the limits", good / seconds)
    for metric in options.percentile_metrics:
        times = [value for timing in done for value in timing.times(metric)]
        results.add_times(metric, times, options.metric_percentiles)
    if options.save_detailed:
        results.results |= {
            "input_lens": [timing.input_tokens for timing in timings],
            "output_lens": [timing.output_tokens for timing in timings],
            "ttfts": [timing.arrivals[0] for timing in timings],
            "itls": [timing.times("itl") for timing in timings],
            "errors": [timing.error or "" for timing in timings],
        }
