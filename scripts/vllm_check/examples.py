"""vLLM's examples: all are imported, and those that small models can stand in for are run."""

import sys
from contextlib import contextmanager

import httpx
from selfright.utils.network_utils import get_open_port

from scripts.vllm_check.server import serving
from scripts.vllm_check.workspace import SELFRIGHT_RUN, Results, run_as_vllm

LEAST_IMPORTED = 80
_MODEL = "Qwen/Qwen3-0.6B"
_OFFLINE = """
    basic/offline_inference/basic.py
    basic/offline_inference/chat.py --max-tokens 8
    basic/offline_inference/classify.py
    basic/offline_inference/embed.py
    basic/offline_inference/generate.py --max-tokens 8
    basic/offline_inference/score.py
    deployment/async_llm_streaming.py
    deployment/llm_engine_example.py
    features/automatic_prefix_caching/prefix_caching_offline.py
    features/reset_kv/reset_kv_offline.py
    features/structured_outputs/structured_outputs_offline.py
    observability/metrics/offline.py
    rl/batch_invariance/reproducibility_offline.py
"""
_CLIENTS = (  # of localhost:8000
    "basic/online_serving/openai_chat_completion_client.py",
    "basic/online_serving/openai_completion_client.py",
)
_DETECTOR = "basic/online_serving/watermark_detection_server.py"


def check_imports(_options):
    status, output = run_as_vllm("-m", "scripts.vllm_check.imports")
    if status:
        sys.exit(output)
    entries = Results("imports").read().values()
    passed = [entry for entry in entries if entry["outcome"] == "passed"]
    _list_failures(entries)
    refused = sum(bool(entry["message"]) for entry in passed)
    print(f"{len(passed)} of {len(entries)} examples import.", end=" ")
    print(f"{refused} of those import a name that is refused when it is used.")
    return len(passed) >= LEAST_IMPORTED


def check_examples(options):
    results = Results("examples")
    results.start(options)
    settled = results.settled()

    def run(name, *arguments):
        status, output = run_as_vllm(f"examples/{name}", *arguments)
        results.add(name, *(("failed", output[-2000:]) if status else ("passed",)))

    for name, *arguments in map(str.split, _OFFLINE.strip().splitlines()):
        if name not in settled:
            run(name, *arguments)
    if clients := [name for name in _CLIENTS if name not in settled]:
        with _failing(results, *clients), serving([*SELFRIGHT_RUN, "vllm", "serve", _MODEL]):
            for name in clients:
                run(name)
    if _DETECTOR not in settled:
        with _failing(results, _DETECTOR):
            _ask_detector()
            results.add(_DETECTOR, "passed")
    entries = results.read().values()
    failures = _list_failures(entries)
    print(f"{len(entries) - failures} of {len(entries)} examples ran to their end.")
    return not failures


def _ask_detector():
    port = str(get_open_port())
    command = [f"examples/{_DETECTOR}", "--tokenizer", _MODEL, "--key", "1", "--port", port]
    with serving([*SELFRIGHT_RUN, *command], announcement="Uvicorn running"):
        url = f"http://127.0.0.1:{port}/detect"
        reply = httpx.post(url, json={"text": "one two three"}, timeout=60, trust_env=False)
    if reply.status_code != 200 or reply.json()["num_scored_tokens"] != 3:
        raise RuntimeError(f"It answered {reply.status_code}: {reply.text}")


@contextmanager
def _failing(results, *names):
    try:
        yield
    except RuntimeError as error:
        for name in names:
            results.add(name, "failed", str(error))


def _list_failures(entries):
    failed = [entry for entry in entries if entry["outcome"] == "failed"]
    for entry in failed:
        print(f"{entry['name']}: {entry['message'].strip().splitlines()[-1][:200]}")
    return len(failed)
