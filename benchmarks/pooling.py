"""Embedding and reranking throughput on text of mixed length, against sentence-transformers.

Both tokenize and run the same texts in float32 on the same threads, in alternating rounds. The peer
sorts its input by length, and gets the faster of two batch sizes.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.options import save
from benchmarks.workspace import note, wikitext
from selfright import LLM
from selfright.system.host import cpu_budget
from selfright.weights.hub.resolution import resolve

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
PEER_BATCH_SIZES = (8, 32)  # 32 is its default; a smaller batch pads less
QUERY = "Who was the poet Du Fu?"


def mixed_texts(count: int) -> list[str]:
    """Half have under 30 words, and one in twenty over 110."""
    words = wikitext().replace("<unk>", "it").split()
    draw = random.Random(0)
    lengths = [min(1 + int(draw.lognormvariate(3.4, 0.8)), 180) for _ in range(count)]
    starts = [draw.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.1)  # until the other side's threads have stopped spinning
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(name: str, texts: list[str], rounds: int) -> dict[str, Any]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    folder = str(resolve(name))
    with LLM(folder) as llm:
        options: dict[str, Any] = {"truncate_prompt_tokens": -1, "use_tqdm": False}
        ours: Callable[[], Any]
        if name.startswith("cross-encoder/"):
            pairs = [(QUERY, text) for text in texts]
            peer = partial(CrossEncoder(folder, device="cpu").predict, pairs)
            ours = partial(llm.score, QUERY, texts, **options)
        else:
            peer = partial(SentenceTransformer(folder, device="cpu").encode, texts)
            ours = partial(llm.embed, texts, **options)
        tokens = sum(len(output.prompt_token_ids) for output in ours())
        peer(batch_size=PEER_BATCH_SIZES[0])
        size = min(PEER_BATCH_SIZES, key=lambda size: seconds(partial(peer, batch_size=size)))
        times = [(seconds(ours), seconds(partial(peer, batch_size=size))) for _ in range(rounds)]
    return {
        "ours": tokens / statistics.median(mine for mine, _ in times),
        "peer": tokens / statistics.median(theirs for _, theirs in times),
        "ratio": statistics.median(theirs / mine for mine, theirs in times),
        "peer_batch_size": size,
    }


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    torch.set_num_threads(cpu_budget().value)

    results = {}
    for name in options.models:
        note(f"Measuring {name}")
        results[name] = compare(name, mixed_texts(options.texts), options.rounds)
    save(results, options.json)
    print("| Model | Ours, tokens/s | sentence-transformers | Its batch size | Ratio |")
    print("|---" * 5 + "|")
    for name, row in results.items():
        print(
            f"| {name} | {row['ours']:,.0f} | {row['peer']:,.0f} | {row['peer_batch_size']} "
            f"| {row['ratio']:.2f}x |"
        )


if __name__ == "__main__":
    main()
