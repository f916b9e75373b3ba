"""Small models under the names that vLLM's examples and tests ask for.

Each name becomes a link in the folder where they run, and a local path wins over the hub.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from scripts.vllm_check.workspace import CACHE, SOURCE
from selfright.weights.hub.resolution import resolve

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = CACHE / "adapter"
_CHAT_NAMES = """
    HuggingFaceH4/zephyr-7b-beta Qwen/Qwen2-1.5B-Instruct Qwen/Qwen2.5-1.5B-Instruct
    Qwen/Qwen2.5-3B-Instruct Qwen/Qwen3-0.6B Qwen/Qwen3-1.7B Qwen/Qwen3-8B
    meta-llama/Llama-3.2-1B-Instruct
"""
_OTHERS = {
    "openai-community/gpt2": "openai-community/gpt2",
    "intfloat/e5-small": "intfloat/e5-small-v2",
    "BAAI/bge-reranker-v2-m3": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "jason9693/Qwen2.5-1.5B-apeach": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_DEFAULT_REPLY_TOKENS = 256  # so small a model may otherwise repeat itself to the context's end


def prepare(chat_model):
    chat = _chat_model(chat_model)
    for name in _CHAT_NAMES.split():
        _link(SOURCE / name, chat)
    _link(
        SOURCE / "facebook/opt-125m",
        _with_opts_start_token(resolve(chat_model.removesuffix("-Instruct"))),
    )
    for name, model in _OTHERS.items():
        _link(SOURCE / name, resolve(model))
    _write_adapter(json.loads((chat / "config.json").read_text()))


def _link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _chat_model(name):
    original, folder = resolve(name), CACHE / "chat-model"
    for file in original.iterdir():
        if file.name != "generation_config.json":
            _link(folder / file.name, file)
    defaults = json.loads((original / "generation_config.json").read_text())
    defaults["max_new_tokens"] = _DEFAULT_REPLY_TOKENS
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def _with_opts_start_token(base):
    """Tests count on a model that goes on with any text, and on OPT's </s> before each."""
    folder = CACHE / "start-token-model"
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        _link(folder / name, base / name)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((base / name).read_text().replace("<|endoftext|>", "</s>"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = ("</s>", tokenizer.token_to_id("</s>"))
    tokenizer.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[start])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _write_adapter(config, rank=8):
    """Random, and small enough that the model still writes sense."""
    random, width = np.random.default_rng(0), config["hidden_size"]
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{side}.weight": (
            random.normal(0, 0.01, shape).astype(np.float32)
        )
        for layer in range(config["num_hidden_layers"])
        for side, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    ADAPTER.mkdir(exist_ok=True)
    save_file(tensors, ADAPTER / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
    (ADAPTER / "adapter_config.json").write_text(json.dumps(settings))
