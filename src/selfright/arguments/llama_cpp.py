"""llama.cpp's options, each with what to use in its place. None of them is accepted.

Some look like the start of one of ours: argparse alone would take -t for -tp, and -c for -cc.
"""

from __future__ import annotations

_IN_A_REQUEST = "--override-generation-config, or a field of the request"
_OURS = {
    "-m -hf -hfr --hf-repo -hff --hf-file -mu --model-url": "--model",
    "-hft": "HF_TOKEN",
    "-a --alias": "--served-model-name",
    "-t -tb --threads-batch": "--threads",
    "-C -Cr --cpu-mask --cpu-range": "VLLM_CPU_OMP_THREADS_BIND",
    "-c --ctx-size": "--max-model-len",
    "-b -ub --batch-size --ubatch-size": "--max-num-batched-tokens",
    "-np --parallel": "--max-num-seqs",
    "-n --predict --n-predict": "--override-generation-config.max_new_tokens",
    "-r --reverse-prompt": "a request's stop",
    "-s": "--seed",
    "--temp --top-k --top-p --min-p --repeat-penalty": _IN_A_REQUEST,
    "-l --logit-bias": "a request's logit_bias",
    "-j -jf --json-schema --grammar --grammar-file": "a request's structured_outputs",
    "-ctk -ctv --cache-type-k --cache-type-v": "--kv-cache-dtype",
    "-ngl --gpu-layers --n-gpu-layers -dev": "--device",
    "-sm -ts --split-mode --tensor-split": "--tensor-parallel-size or --pipeline-parallel-size",
    "-mg --main-gpu": "CUDA_VISIBLE_DEVICES",
    "-md -hfd --model-draft": "--speculative-config",
    "--lora": "--enable-lora and --lora-modules",
    "--embedding --embeddings --rerank --reranking": "--runner pooling",
    "--chat-template-file": "--chat-template",
    "--api-key-file": "VLLM_API_KEY",
    "-to": "--client-timeout",
    "-v -lv --verbose": "VLLM_LOGGING_LEVEL",
    "-p --prompt": "`selfright chat -q`",
    "-sys": "`selfright chat --system-prompt`",
    "-cb --cont-batching -fa --flash-attn --jinja": "nothing, because that is always on",
}
INSTEAD = {option: ours for options, ours in _OURS.items() for option in options.split()}
