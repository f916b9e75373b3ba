"""The random checkpoints that llama.cpp's converter turns into GGUF files.

The tests compare each file with transformers. To compare them with llama.cpp itself:

    python -m tests.weights.converted_families path/to/llama-server [RECIPE...]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.servers import Server
from tests.models.support import build, logprobs
from tests.support.checkpoints import random_checkpoint, reference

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
    "ministral3_text": (),
    "glm4": (),
    "glm4_moe": (),
    "olmo2": (),
    "olmo3": (),
    "minimax_m2": (),
    "llama4": ("attention_chunk_size", "floor_scale", "attn_scale"),
    "qwen3_next": ("mlp_only_layers",),
    "lfm2": (),
    "lfm2_moe_plain": (),
    "nemotron_super": (),
    "nemotron_lightning": (),
    "granite_hybrid": (),
    "granite_hybrid_dense": ("position_embedding_type",),
    "deepseek_v32": (),
    "glm_moe_dsa": ("mlp_layer_types",),
}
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


def compare(program, *recipes):
    """Neither side is given the settings that a file cannot hold."""
    recipes, agree = recipes or CONVERTED, True
    with tempfile.TemporaryDirectory() as folder:
        convert(folder, map(random_checkpoint, recipes), OLDER_LLAMA_CPP="1")
        for recipe in recipes:
            path, tokens = Path(folder, f"{recipe}.gguf"), reference(recipe)[0].tolist()
            try:
                difference = _difference(program, path, tokens)
                print(f"{recipe}: logprobs differ by up to {difference:.4f}", flush=True)
                agree &= difference < _TOLERANCE
            except (SystemExit, ValueError) as error:
                print(f"{recipe}: not run: {str(error)[-600:]}", flush=True)
                agree = False
    return agree


if __name__ == "__main__":
    sys.exit(not compare(*sys.argv[1:]))
