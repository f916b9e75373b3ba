"""`selfright bench`, against a real engine, a real server and a stream of known timing."""

import json
import statistics
import threading
import time
from itertools import pairwise
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from selfright.bench.datasets import Sample
from selfright.bench.load import Timing, arrival_times, run_load, time_request
from selfright.cli.main import main
from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server


@pytest.fixture(scope="module")
def model():
    return random_checkpoint("llama", tokenizer=True)


@pytest.fixture(scope="module")
def server(model):
    flags = ("--served-model-name", "tiny", "--max-model-len", 256, "--api-key", "secret")
    with Server(model, *flags) as running:
        yield running


def bench(tmp_path, options, status=0):
    assert main(["bench", *options.split(), "--output-json", str(tmp_path / "out.json")]) == status
    return json.loads((tmp_path / "out.json").read_text())


def test_latency(model, tmp_path):
    options = "--input-len 5 --output-len 3 --batch-size 2 --num-iters-warmup 1 --num-iters 4"
    results = bench(tmp_path, f"latency --model {model} --max-model-len 64 --n 2 {options}")
    assert len(results["latencies"]) == 4
    assert results["percentiles"]["50"] == pytest.approx(statistics.median(results["latencies"]))
    assert (results["total_input_tokens"], results["total_output_tokens"]) == (40, 48)
    assert 0 < results["mean_ttft_ms"] < results["mean_e2el_ms"] <= 1000 * results["avg_latency"]


def test_throughput_on_sharegpt(model, tmp_path):
    turns = [{"value": "one two three four five"}, {"value": "a b c d"}]
    talks = [turns, turns[:1], [{"value": "hi"}, turns[1]]]  # the last two are left out
    dataset = json.dumps([{"conversations": talk} for talk in talks])
    (tmp_path / "talks.json").write_text(dataset, encoding="utf-8-sig")
    options = f"--dataset-name sharegpt --dataset-path {tmp_path}/talks.json --num-prompts 3"
    results = bench(tmp_path, f"throughput --model {model} --max-model-len 64 {options}")
    assert (results["num_requests"], results["total_num_tokens"]) == (3, 3 * (5 + 4))
    assert results["tokens_per_second"] == pytest.approx(27 / results["elapsed_time"])


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_serve_counts_what_the_server_counts(server, model, backend, tmp_path, capsys):
    counters = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    before = [server.metric(name) for name in counters]
    results = bench(
        tmp_path,
        f"serve --backend {backend} --port {server.port} --api-key secret --tokenizer {model} "
        "--num-prompts 5 --random-input-len 20 --random-output-len 6 --max-concurrency 2 "
        f"--request-rate 200 --metric-percentiles 75,99.9 --save-detailed --plot {tmp_path}/a.svg "
        "--goodput e2el:600000 --metadata run=first",
    )
    counted = [server.metric(name) - start for name, start in zip(counters, before, strict=True)]
    assert [results["total_input_tokens"], results["total_output_tokens"]] == counted
    assert results["output_lens"] == [6] * 5
    assert backend == "openai-chat" or results["input_lens"] == [20] * 5
    assert results["median_ttft_ms"] == pytest.approx(1000 * statistics.median(results["ttfts"]))
    assert results["p75_itl_ms"] <= results["p99.9_itl_ms"]
    assert (results["request_goodput"], results["run"]) == (results["request_throughput"], "first")
    assert "Time to first token" in capsys.readouterr().out
    assert "Inter-token latency" in "".join(
        ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    )


def test_serve_says_how_much_of_a_repeated_run_was_cached(server, model, tmp_path):
    options = f"serve --port {server.port} --api-key secret --tokenizer {model} --seed 41 "
    options += "--num-prompts 2 --input-len 40 --output-len 1"
    assert [bench(tmp_path, options)["cached_input_tokens"] for _ in range(2)] == [0, 64]


def test_serve_reports_failures(server, model, tmp_path, capsys):
    options = f"serve --base-url {server.url} --tokenizer {model} --num-prompts 2 --input-len 300"
    results = bench(tmp_path, f"{options} --api-key secret", status=1)
    assert (results["completed"], results["failed"]) == (0, 2)
    assert "2 of 2 requests failed" in capsys.readouterr().err
    assert main(["bench", *options.split(), "--api-key", "wrong"]) == 1
    assert "401" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("speed", "no benchmark 'speed'"),
        ("serve --request-rate 0", "--request-rate must be"),
        ("serve --goodput ttft", "--goodput must be"),
        ("serve --percentile-metrics ttft,x", "--percentile-metrics must be"),
        ("serve --num-promts 1", "Did you mean --num-prompts"),
        ("latency --model x --plot /dev/null/a.svg", "cannot be written"),
    ],
)
def test_a_bad_option_is_named(options, message, capsys):
    assert main(["bench", *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_only_chunks_with_output_are_timed(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("selfright.bench.load.time", SimpleNamespace(perf_counter=lambda: now[0]))

    def stream(route, body):
        deltas = {
            1: {"role": "assistant", "content": ""},
            4: {"content": "a"},
            6: {"reasoning": "b"},
        }
        for now[0], delta in (deltas | {9: {"content": "cd"}}).items():
            yield {"choices": [{"delta": delta}]}
        now[0] = 10
        yield {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 4}}

    timing = time_request(SimpleNamespace(stream=stream), "chat/completions", {}, Sample("", [], 4))
    times = {metric: timing.times(metric) for metric in ("ttft", "itl", "tpot", "e2el")}
    assert times == {"ttft": [4], "itl": [2, 3], "tpot": [2], "e2el": [10]}


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_arrivals_have_the_rate_and_burstiness(burstiness):
    times = arrival_times(20_000, 10, burstiness, seed=0)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert statistics.fmean(gaps) == pytest.approx(0.1, rel=0.05)
    assert statistics.pstdev(gaps) == pytest.approx(0.1 / burstiness**0.5, rel=0.08)


def test_the_load_keeps_to_its_concurrency_and_schedule():
    threads, together = set(), threading.Barrier(3, timeout=60)

    def send(sample):
        threads.add(threading.get_ident())
        together.wait()
        return Timing(sample, seconds=time.perf_counter())

    start = time.perf_counter()
    _, timings = run_load(send, range(6), [0] * 5 + [0.05], concurrency=3, progress=False)
    assert [timing.input_tokens for timing in timings] == list(range(6))
    assert len(threads) == 3
    assert timings[-1].seconds >= start + 0.05
