"""The random checkpoints that llama.cpp's converter turns into GGUF files.

The tests compare each file with transformers. To compare them with llama.cpp itself:

    python -m tests.weights.converted_families path/to/llama-server [RECIPE...]
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.servers import Server
from tests.models.support import build, logprobs
from tests.support.checkpoint_recipes import ALL_RECIPES
from tests.support.checkpoints import random_checkpoint
from tests.support.recipes import rope

# Each recipe, and those of its settings that no published model has and so GGUF cannot hold.
CONVERTED = {
    "llama": (),
    "llama_linear": (),
    "mistral": ("model_type", "sliding_window"),
    "qwen2_yarn": (),
    "qwen3": (),
    "qwen3_moe": ("mlp_only_layers",),
    "gemma3": ("layer_types", "query_pre_attn_scalar"),
    "phi3_longrope": (),
    "mixtral": (),
    "granite": (),
    "smollm3": ("layer_types", "sliding_window"),
    "gpt_oss": ("swiglu_limit", "swiglu_alpha"),
    "qwen3_5": (),
    "qwen3_5_moe": (),
    "deepseek_v3": ("rope_parameters",),
    "gemma4": (),
    "gemma4_moe": (),
    "ministral3": (),
    "ministral3_text": (),
    "gemma4_unified": (),
    "glm4": (),
    "glm4_moe": (),
    "olmo2": (),
    "olmo3": (),
    "minimax_m2": (),
    "muse_glimmer": (),
    "llama4": ("attention_chunk_size", "floor_scale", "attn_scale"),
    "qwen3_next": ("mlp_only_layers",),
    "lfm2": (),
    "lfm3": (),
    "lfm2_moe_plain": (),
    "nemotron_super": (),
    "nemotron_lightning": (),
    "granite_hybrid": (),
    "granite_hybrid_dense": ("position_embedding_type",),
    "deepseek_v32": (),
    "glm_moe_dsa": ("mlp_layer_types",),
}
_LOCAL, _FULL = "sliding_attention", "full_attention"
_SQUARE_HEADS = {"linear_key_head_dim": 32, "mlp_only_layers": []}
# What llama.cpp assumes of a family, where its recipe has another value on purpose.
_AS_PUBLISHED = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), _SQUARE_HEADS),
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma3": {"num_hidden_layers": 6, "layer_types": [_LOCAL] * 5 + [_FULL]},
    "gemma4": {"layer_types": [_LOCAL, _LOCAL, _FULL] * 2},
    "gemma4_unified": {"num_hidden_layers": 6, "final_logit_softcapping": 30.0},
    "olmo3": {"num_hidden_layers": 4, "layer_types": [_LOCAL] * 3 + [_FULL]},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "llama4": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "granite_hybrid_dense": {"intermediate_size": 96, "mamba_proj_bias": False},
    "gpt_oss": rope("default"),  # it rounds the ends of YaRN's ramp, as the original does not
}
# llama.cpp 9222 has no sparse attention and no Muse or LFM3, and wants Phi-3's own vocabulary.
_NOT_FOR_LLAMA_CPP = ("deepseek_v32", "glm_moe_dsa", "muse_glimmer", "lfm3", "phi3_longrope")
# It takes this from its command line, whatever the file says.
_OPTIONS = {"qwen2_yarn": "--yarn-beta-fast 4"}
_LENGTHS = (1, 9, 48, 100)
_TOLERANCE = 0.01


def convert(output, folders, **environment):
    script = Path(__file__).with_name("convert_with_llama_cpp.py")
    command = [sys.executable, script, llama_cpp.source(), output, *folders]
    subprocess.run(command, check=True, env=os.environ | environment)


def overrides(recipe):
    config = json.loads((random_checkpoint(recipe) / "config.json").read_text())
    config = config.get("text_config", config)
    # A file's rope arrives as rope_scaling.
    return {
        key.replace("rope_parameters", "rope_scaling"): config[key] for key in CONVERTED[recipe]
    }


def _difference(program, path, tokens):
    ours = logprobs(build(path), tokens)
    options = "-t 1 -np 1 -c 256 -fa off -ctk f32 -ctv f32 --fit off --no-warmup --offline"
    options += " " + _OPTIONS.get(path.stem, "")
    differences = []
    with Server("llama.cpp", [program, "-m", str(path), *options.split()]) as server:
        server.wait()
        for length in _LENGTHS:
            body = {"prompt": tokens[:length], "n_predict": 1, "n_probs": 5, "cache_prompt": False}
            with server.send("/completion", json.dumps(body)) as response:
                (step,) = json.load(response)["completion_probabilities"]
            for each in step["top_logprobs"]:
                differences.append(abs(each["logprob"] - ours[length - 1, each["id"]]))
    return max(differences)


def _as_published(name, folder):
    from tests.support import checkpoint_builder

    recipe = ALL_RECIPES[name]
    ALL_RECIPES[name] = replace(recipe, settings=recipe.settings | _AS_PUBLISHED.get(name, {}))
    checkpoint_builder.build(name, folder / name)
    return folder / name


def compare(program, *recipes):
    """Neither side is given the settings that a file cannot hold."""
    recipes = recipes or [each for each in CONVERTED if each not in _NOT_FOR_LLAMA_CPP]
    tokens, worst = [(37 * index * index + 11) % 500 + 7 for index in range(max(_LENGTHS))], 0
    with tempfile.TemporaryDirectory() as folder:
        sources = [_as_published(recipe, Path(folder, "sources")) for recipe in recipes]
        convert(folder, sources, OLDER_LLAMA_CPP="1")
        for recipe in recipes:
            try:
                difference = _difference(program, Path(folder, f"{recipe}.gguf"), tokens)
                print(f"{recipe}: logprobs differ by up to {difference:.4f}", flush=True)
            except RuntimeError as error:
                difference = math.inf
                print(f"{recipe}: not run: {error}", flush=True)
            worst = max(worst, difference)
    return worst < _TOLERANCE


if __name__ == "__main__":
    sys.exit(not compare(*sys.argv[1:]))
