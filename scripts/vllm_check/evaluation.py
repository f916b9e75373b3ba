"""lm-eval on GSM8K, through its vLLM back end and over HTTP: the score and each text must agree."""

import json
import sys
import tempfile
from pathlib import Path

from selfright.utils.network_utils import get_open_port

from benchmarks.workspace import shared_file
from scripts.vllm_check.server import serving
from scripts.vllm_check.workspace import CACHE, SELFRIGHT_RUN, Results, run_as_vllm
from selfright.weights.hub.resolution import resolve

_QUESTIONS, _SHOTS, _REPLY_TOKENS = 50, 2, 96


def check_lm_eval(options):
    model, port, results = resolve(options.chat_model), str(get_open_port()), Results("lm-eval")
    results.start(options)
    if "in process" not in results.settled():
        results.add("in process", "passed", _evaluate("vllm", f"pretrained={model}", "auto"))
    score, texts = results.read()["in process"]["message"]
    with serving([*SELFRIGHT_RUN, "vllm", "serve", model, "--port", port]):
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        # As chats: a client that tokenises with transformers would drop SmolLM2's rule for digits.
        arguments = f"model={model},base_url={url},num_concurrent=25"
        http_score, http_texts = _evaluate("local-chat-completions", arguments, 1)
    same = sum(text == http_texts[question] for question, text in texts.items())
    print(f"In process: {score}\nOver HTTP:  {http_score}")
    distinct = len({text for text in texts.values() if text.strip()})  # empty ones prove nothing
    print(f"{same} of {len(texts)} texts are the same both ways. {distinct} are distinct.")
    return score == http_score and same == distinct == _QUESTIONS


def _evaluate(backend, arguments, batch_size):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task.yaml").write_text(json.dumps(_task(folder)))
        status, output = run_as_vllm(
            *("lm_eval", "--model", backend, "--model_args", arguments, "--tasks"),
            *(folder / "task.yaml", "--limit", _QUESTIONS, "--num_fewshot", _SHOTS),
            *("--gen_kwargs", f"max_gen_toks={_REPLY_TOKENS}", "--batch_size", batch_size),
            "--apply_chat_template",  # without it, this model often ends before its first word
            *("--log_samples", "--output_path", folder / "out"),
            seconds=1800,
        )
        if status:
            sys.exit(output[-3000:])
        [summary], [samples] = folder.rglob("results_*.json"), folder.rglob("samples_*.jsonl")
        [metrics] = json.loads(summary.read_text())["results"].values()
        rows = map(json.loads, samples.read_text().splitlines())
        score = {key: value for key, value in metrics.items() if key.startswith("exact_match,")}
        return score, {str(row["doc_id"]): row["resps"][0][0] for row in rows}


def _task(folder):
    """lm-eval's own task, on the local test set. Its last questions serve as the shots."""
    [own] = CACHE.glob("venv/lib/*/site-packages/lm_eval/tasks/gsm8k/gsm8k.yaml")
    questions = shared_file("data/gsm8k_test.jsonl")
    (folder / "shots.jsonl").write_text("\n".join(questions.read_text().splitlines()[-_SHOTS:]))
    files = {"test": str(questions), "train": str(folder / "shots.jsonl")}
    return {
        "include": str(own),
        "task": "gsm8k_local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "data")},
        "fewshot_config": {"sampler": "first_n"},  # a shared prefix is computed once
    }
