"""The commands and flags that the README and docs have shown. Scripts rely on them all."""

import re
import subprocess
import sys

import pytest

from selfright import EngineArgs

ENGINE = """
    --model --served-model-name --tokenizer --revision --download-dir --load-format --dtype
    --quantization -q --max-model-len --hf-overrides --max-logprobs --runner --pooler-config
    --language-model-only --device --threads --gpu-memory-utilization --kv-cache-dtype
    --kv-cache-memory-bytes --block-size --max-num-seqs --scheduling-policy --speculative-config
    --enforce-eager --tensor-parallel-size -tp -pp --data-parallel-size -dp --enable-expert-parallel
    --distributed-executor-backend --enable-lora --max-loras --max-lora-rank --chat-template
    --limit-mm-per-prompt --mm-processor-kwargs --max-image-bytes
    --max-image-pixels --allowed-media-domains --allowed-local-media-path --disable-log-stats
    --enable-log-requests --config
"""
REQUESTS = """
    --lora-modules --tool-call-parser --reasoning-parser --tool-parser-plugin
    --reasoning-parser-plugin --trust-request-chat-template --no-enable-prompt-tokens-details
    --max-body-bytes --max-json-depth --max-json-items --max-messages --max-tools --max-stop-strings
    --max-prompts --max-n --max-choices --max-reply-bytes --default-chat-template-kwargs
    --max-schema-bytes --max-schema-depth --schema-compile-timeout
"""
HTTP = """
    --host --port --api-key --ssl-certfile --ssl-keyfile --allowed-origins --allowed-methods
    --allowed-headers --allow-credentials --root-path --uvicorn-log-level
    --disable-uvicorn-access-log --enable-tokenizer-info-endpoint --max-bytes-in-flight
    --max-header-bytes --max-tokenize-tokens --max-num-queued-reqs --max-unsent-bytes
    --max-response-store-bytes --client-timeout --shutdown-timeout
"""
RESULTS = " --input-len --output-len --output-json --plot "
PROMPTS = " --num-prompts --dataset-name --dataset-path --random-range-ratio --random-prefix-len "
LOAD = """
    --base-url --host --port --backend --endpoint --api-key --model --tokenizer --request-rate
    --burstiness --max-concurrency --num-warmups --temperature --top-p --top-k --min-p --ignore-eos
    --extra-body --metric-percentiles --goodput --save-result --save-detailed
"""
COMMANDS = {
    "selfright serve": ENGINE + REQUESTS + HTTP,
    "selfright.entrypoints.openai.api_server": ENGINE + REQUESTS + HTTP,
    "selfright doctor": ENGINE + REQUESTS + HTTP,
    "selfright run-batch": ENGINE + REQUESTS + "-i -o --overwrite",
    "selfright chat": "--api-key",
    "selfright bench latency": ENGINE + RESULTS + "--batch-size --num-iters --num-iters-warmup",
    "selfright bench throughput": ENGINE + RESULTS + PROMPTS,
    "selfright bench serve": RESULTS + PROMPTS + LOAD,
}
WITHOUT_EFFECT = {
    "swap_space": 4,
    "enable_chunked_prefill": True,
    "compilation_config": {"level": 3},
    "trust_remote_code": True,
    "nnodes": 1,
    "logprobs_mode": "raw_logprobs",
    "tokenizer_mode": "auto",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_flag(command):
    words = [sys.executable, "-m", *command.split(), "--help"]
    shown = subprocess.run(words, capture_output=True, text=True, check=True, timeout=120).stdout
    assert set(COMMANDS[command].split()) - set(re.findall(r"(?<!\w)--?\w[\w-]*", shown)) == set()


def test_engine_flags_are_keywords():
    names = [flag[2:].replace("-", "_") for flag in ENGINE.split() if flag.startswith("--")]
    args = EngineArgs(model="m", max_model_len="16K", max_num_seqs="1k", **WITHOUT_EFFECT)
    assert [name for name in names if not hasattr(args, name)] == ["config"]
    assert (args.max_model_len, args.max_num_seqs) == (16384, 1000)
