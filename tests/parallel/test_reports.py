"""A script and a command that failed on vLLM's ranks, as their users typed them."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.faults.support import is_gone
from tests.parallel.quantized_checkpoints import write_quantized
from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server, wait_until
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, post

SCRIPT = """
import json, sys
import psutil
from selfright import LLM, SamplingParams
from selfright.inputs import TokensPrompt

llm = LLM(model=sys.argv[1], tensor_parallel_size=2)
prompts = [TokensPrompt(prompt_token_ids=ids) for ids in ([11, 12, 13], [400] * 40)]
outputs = llm.generate(prompts, SamplingParams(max_tokens=8, ignore_eos=True))
ranks = psutil.Process().children(recursive=True)
print(json.dumps({
    "lengths": [len(output.outputs[0].token_ids) for output in outputs],
    "ranks": [rank.pid for rank in ranks],
    "mapped": [region.path for rank in ranks for region in rank.memory_maps()],
}))
"""
COMMAND = (
    "--gpu-memory-utilization 0.94 --tensor-parallel-size 8 --max-model-len 128K "
    "--max-num-batched-tokens 16K --reasoning-parser deepseek_r1 --enable-auto-tool-choice "
    "--tool-call-parser deepseek_v3"
)
TOKENIZER_SIZE = 49152


def with_tokenizer(folder, smollm):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    return folder


def has_ended(pid):
    try:
        return is_gone(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def test_an_fp8_moe_on_two_ranks_prints_no_warning_and_leaves_nothing(smollm, tmp_path):
    config = json.loads((random_checkpoint("qwen3_moe") / "config.json").read_text())
    folder = write_quantized(tmp_path / "model", config | {"vocab_size": TOKENIZER_SIZE}, "fp8")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (scratch := tmp_path / "scratch").mkdir()
    done = subprocess.run(
        [sys.executable, script, with_tokenizer(folder, smollm)],
        env=os.environ | {"TMPDIR": str(scratch), "PYTHONWARNINGS": "always"},
        cwd=scratch,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert not any(word in done.stderr.lower() for word in ("warn", "error", "traceback"))
    seen = json.loads(done.stdout)
    assert (seen["lengths"], len(seen["ranks"])) == ([8, 8], 2)
    wait_until(lambda: all(map(has_ended, seen["ranks"])), 5, "the ranks to end")
    assert not [path for path in seen["mapped"] if path.startswith(("/dev/shm", "/SYSV"))]
    assert not list(scratch.iterdir())


@pytest.mark.wide
def test_a_padded_awq_deepseek_on_eight_ranks(shared_data, smollm, tmp_path):
    config = json.loads((shared_data / "configs" / "deepseek-ai--DeepSeek-V3.json").read_text())
    config |= {"hidden_size": 64, "num_hidden_layers": 2, "first_k_dense_replace": 1}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "n_routed_experts": 16}
    config |= {"intermediate_size": 256, "moe_intermediate_size": 256, "eos_token_id": 2}
    config |= {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    config["vocab_size"] = TOKENIZER_SIZE * 4 // 3  # a quarter of the draws would be padding
    folder = with_tokenizer(write_quantized(tmp_path, config, "awq"), smollm)
    tools = [{"type": "function", "function": {"name": "ping", "parameters": {"type": "object"}}}]
    call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n```json\n{}\n```<｜tool▁call▁end｜>"  # noqa: RUF001
    forced = f"<think>Hm.</think><｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>"  # noqa: RUF001

    with Server(folder, *COMMAND.split()) as server:
        children = psutil.Process(server.process.pid).children()
        ranks = [child for child in children if "selfright.worker.main" in child.cmdline()]
        assert len(ranks) == 8
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 131072
        asked = {"n": 8, "max_tokens": 8, "seed": 0, "ignore_eos": True, "return_token_ids": True}
        choices = post(server, COMPLETIONS, prompt="Hello", temperature=1.5, **asked)["choices"]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        assert len(tokens) == 64
        assert max(tokens) < TOKENIZER_SIZE
        constraint = {"choice": [forced]}
        reply = post(server, CHAT, messages=HELLO, tools=tools, structured_outputs=constraint)
        message = reply["choices"][0]["message"]
        assert message["reasoning"] == "Hm."
        assert message["tool_calls"][0]["function"] == {"name": "ping", "arguments": "{}"}
    assert "warn" not in server.log.lower()
    wait_until(lambda: all(map(is_gone, ranks)), 5, "the ranks to end")
