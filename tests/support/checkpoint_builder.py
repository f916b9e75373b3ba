"""Builds random checkpoints with transformers: `python -m ... FOLDER RECIPE[+tokenizer]...`.

A freshly initialised model attends evenly and predicts evenly, so a wrong formula would pass.
These weights are scaled until attention is peaked and logits have a standard deviation near 3.
"""

import copy
import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from selfright.weights.hub.resolution import resolve
from tests.support.checkpoint_recipes import RECIPES

# Of queries and keys each: their scores get a standard deviation of its square.
_ATTENTION_GAIN = 1.6
_LOGIT_GAIN = 3.0
_IMAGE_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.45, 0.4],
    "image_std": [0.3, 0.25, 0.35],
}


def build(name, folder):
    family, _, tokenizer = name.partition("+")
    recipe = RECIPES[family]
    torch.manual_seed(zlib.crc32(family.encode()))
    kind = getattr(transformers, recipe.architecture)
    model = kind(_config(kind, recipe, *((49152, 4096) if tokenizer else (512, 256))))
    with torch.no_grad():
        for tensor_name, tensor in model.state_dict().items():
            tensor.copy_(_randomised(tensor_name, tensor))
    model.to(getattr(torch, recipe.dtype))
    model.save_pretrained(folder, save_original_format=recipe.published_layout)
    if "image_token_id" in recipe.outer:
        (folder / "preprocessor_config.json").write_text(json.dumps(_IMAGE_PROCESSOR))
    if tokenizer:
        source = resolve("HuggingFaceTB/SmolLM2-135M-Instruct")
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, folder / file)
    else:
        _save_reference(kind, folder)


def _config(kind, recipe, vocab_size, context):
    settings = copy.deepcopy(recipe.settings)
    settings.update(vocab_size=vocab_size, max_position_embeddings=context)
    settings.update(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    rope = settings.get("rope_parameters", {})
    if rope.get("rope_type") == "yarn":
        rope["original_max_position_embeddings"] = int(context / rope["factor"])
    if recipe.outer:
        return kind.config_class(text_config=settings, **copy.deepcopy(recipe.outer))
    return kind.config_class(**settings)


def _randomised(name, fresh):
    noise = torch.randn(fresh.shape)
    if name.endswith(("A_log", "dt_bias")):
        return noise * 0.7 - 1.2  # a state that lasts for some tokens, and not for ever
    if name.endswith("bias"):
        return noise * 0.2
    if name.endswith("sinks"):
        return noise * 2 + 4  # as high as the best of a head's scores
    if fresh.ndim == 1:
        weight = 1 + 0.2 * noise
        if re.search(r"[qk]_norm", name):
            weight *= _ATTENTION_GAIN
        if re.search(r"(model\.norm|decoder\.final_layer_norm|ln_f)\.", name):
            weight *= torch.randn(fresh.shape).sign()  # or a tied head would echo its input
        return weight - 1 + fresh  # some families store a norm's weight less one
    if re.search(r"embed_(tokens|positions)|lm_head|wte|wpe", name):
        return noise * _LOGIT_GAIN * fresh.shape[1] ** -0.5
    if re.search(r"\.c_(attn|proj|fc)\.", name):
        inputs = fresh.shape[0]
    else:
        inputs = fresh.shape[-1] if fresh.ndim == 3 else fresh[0].numel()
    peaked = re.search(
        r"\.(q_proj|k_proj|q_b_proj|kv_b_proj|qkv_proj|qkv|c_attn|gate|router)\.", name
    )
    return noise * inputs**-0.5 * (_ATTENTION_GAIN if peaked else 1.0)


def _save_reference(kind, folder):
    model = kind.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(7, 512, (1, 160))
    with torch.no_grad():
        logprobs = model(tokens).logits[0].log_softmax(-1)
        # Long-rope gives a short text other factors.
        short = model(tokens[:, :48]).logits[0].log_softmax(-1)
    np.savez(folder / "reference.npz", tokens=tokens[0].int(), logprobs=logprobs, short=short)


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    root = Path(sys.argv[1])
    for name in sys.argv[2:]:
        if not (root / name).exists():
            partial = root / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            build(name, partial)
            partial.rename(root / name)


if __name__ == "__main__":
    main()
