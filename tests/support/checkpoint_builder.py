"""Builds random checkpoints with transformers: `python -m ... FOLDER/RECIPE[+tokenizer]...`.

A freshly initialised model attends evenly and predicts evenly, so a wrong formula would pass.
These weights are scaled until attention is peaked and logits have a standard deviation near 3.
"""

import copy
import json
import re
import shutil
import sys
import traceback
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from selfright.weights.hub.resolution import resolve
from tests.support.checkpoint_recipes import ALL_RECIPES
from tests.support.public_data import DATA

# Of queries and keys each: their scores get a standard deviation of its square.
_ATTENTION_GAIN = 1.6
_LOGIT_GAIN = 3.0


def build(name, folder):
    family, _, tokenizer = name.partition("+")
    recipe = ALL_RECIPES[family]
    torch.manual_seed(zlib.crc32(family.encode()))
    kind = getattr(transformers, recipe.architecture)
    config = _config(recipe, *((49152, 4096) if tokenizer else (512, 256)))
    model = kind(kind.config_class(**copy.deepcopy(config)))
    with torch.no_grad():
        for tensor_name, tensor in model.state_dict().items():
            tensor.copy_(_randomised(tensor_name, tensor, recipe.weights))
    model.to(getattr(torch, recipe.dtype))
    model.save_pretrained(folder, save_original_format=recipe.published_layout)
    if recipe.published and recipe.published_layout:  # in the publisher's own spelling
        (folder / "config.json").write_text(json.dumps(config))
    for file, contents in recipe.files.items():
        (folder / file).write_text(json.dumps(contents))
    if tokenizer:
        source = resolve("HuggingFaceTB/SmolLM2-135M-Instruct")
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, folder / file)
    else:
        _save_reference(kind, folder)


def _config(recipe, vocab_size, context):
    outer = {}
    if recipe.published:
        outer = json.loads((DATA / "configs/current" / f"{recipe.published}.json").read_text())
        outer.pop("quantization_config", None)
    settings = _merged(outer.get("text_config", outer), recipe.settings)
    settings.update(vocab_size=vocab_size, max_position_embeddings=context)
    settings.update(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        rope["original_max_position_embeddings"] = int(context / rope["factor"])
    config = _merged(outer, recipe.outer) | {"text_config": settings} if recipe.outer else settings
    return config | {"architectures": [recipe.architecture]}


def _merged(base, changes):
    merged = copy.deepcopy(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested else copy.deepcopy(value)
    return merged


def _randomised(name, fresh, exceptions):
    noise = torch.randn(fresh.shape)
    for pattern, (mean, deviation) in exceptions.items():
        if re.search(pattern, name):
            return mean + deviation * noise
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
    for folder in map(Path, sys.argv[1:]):
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            build(folder.name, partial)
        except Exception:  # it fails the tests that ask for it, and no others
            traceback.print_exc()
        else:
            partial.rename(folder)


if __name__ == "__main__":
    main()
