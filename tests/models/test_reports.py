"""Scripts and commands that failed on vLLM, as their users typed them."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.checkpoints import random_checkpoint
from tests.support.container import container
from tests.support.server import Server

API_SERVER = ("-m", "selfright.entrypoints.openai.api_server")
SCRIPT = """
import sys
from selfright import LLM, SamplingParams

prompts = ["Hello, my name is", "The capital of France is"]
llm = LLM(model=sys.argv[1])
for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8)):
    print(output.prompt_token_ids + list(output.outputs[0].token_ids))
"""


@pytest.fixture
def published_opt(tmp_path):
    """A legacy pickle that stores its tied head, and a tokenizer with no tokenizer.json."""
    import torch
    from safetensors.torch import load_file

    source, folder = random_checkpoint("opt", tokenizer=True), tmp_path / "opt"
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.decoder.embed_tokens.weight"]
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)

    bpe = json.loads((source / "tokenizer.json").read_text())["model"]
    renamed = {"<|im_end|>": "</s>", "<|endoftext|>": "<pad>"}
    vocab = {renamed.get(token, token): index for token, index in bpe["vocab"].items()}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    special = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
    special = {role: {"content": token, **flags} for role, token in special.items()}
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    special = {role: {**token, "__type": "AddedToken"} for role, token in special.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True, **special}))
    return folder


def test_an_unguarded_script_on_opt(published_opt, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", published_opt]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "warn" not in done.stderr.lower()

    source = random_checkpoint("opt", tokenizer=True)
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    sequences = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(len(tokens), tokens[0]) for tokens in sequences] == [(14, 2), (14, 2)]
    for tokens in sequences:
        assert theirs(torch.tensor([tokens])).logits[0, -9:-1].argmax(-1).tolist() == tokens[-8:]


def shaped_like(config_file, folder, smollm, **changes):
    """The real widths and context, with fewer layers and tokens so that the test is quick."""
    config = json.loads(config_file.read_text())
    config.get("text_config", config).update(vocab_size=49152, eos_token_id=2, **changes)
    if "vision_config" in config:
        config["vision_config"]["depth"] = 1
        config["image_token_id"] = 5
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    return folder


def assert_answers_one_token(server):
    reply = server.openai().completions.create(
        model=server.model, prompt="Hi", max_tokens=4, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 4)
    assert "warn" not in server.log.lower() and "CPU quota of 2" in server.log


def test_qwen3_5_with_its_whole_context(shared_data, smollm, tmp_path):
    config = shared_data / "configs" / "Qwen--Qwen3.5-0.8B.json"
    folder = shaped_like(config, tmp_path, smollm, num_hidden_layers=4)
    flags = "--served-model-name small team/small --dtype half --enforce-eager"
    flags += " --no-enable-prefix-caching --load-format dummy"
    env = container(tmp_path / "container")
    with Server(folder, *flags.split(), env=env, command=API_SERVER) as server:
        assert_answers_one_token(server)
        models = server.http.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [
        ("small", 262144),
        ("team/small", 262144),
    ]


def test_qwen2_5_with_a_fixed_cache(shared_data, smollm, tmp_path):
    config = shared_data / "configs" / "Qwen--Qwen2.5-7B-Instruct.json"
    folder = shaped_like(config, tmp_path, smollm, num_hidden_layers=1, intermediate_size=1024)
    flags = "--trust-remote-code --max-model-len 8192 --dtype auto --disable-log-stats"
    flags += " --load-format dummy"
    env = container(tmp_path / "container") | {"VLLM_CPU_KVCACHE_SPACE": "8"}
    with Server(folder, *flags.split(), env=env, command=API_SERVER) as server:
        assert_answers_one_token(server)
