"""A pipeline's step, cut up so that its stages overlap."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from selfright import LLM, SamplingParams
from selfright.backends.interface import Batch
from selfright.parallel.micro_batches import micro_batches
from tests.support.checkpoints import random_checkpoint
from tests.support.wide import wide_only


def batch_of(lengths, outputs):
    """A row's token is its number. There are two page tables."""
    count, starts = len(lengths), np.cumsum([0, *lengths], dtype=np.int32)
    numbers = np.arange(count, dtype=np.int32)
    pages = np.arange(2 * count * 3, dtype=np.int32).reshape(2 * count, 3)
    tokens = np.arange(starts[-1], dtype=np.int32)
    return Batch(tokens, starts, 7 * numbers, pages, np.int32(outputs), adapters=numbers)


def as_run(batches):
    """For each sequence, its rows in the order run, with their positions and pages."""
    sequences = defaultdict(list)
    for batch in batches:
        for s, name in enumerate(batch.adapters):
            pages = batch.pages[s :: len(batch.computed)].tolist()
            tokens = batch.tokens[batch.row_starts[s] : batch.row_starts[s + 1]]
            sequences[name] += [(t, batch.computed[s] + i, pages) for i, t in enumerate(tokens)]
    return sequences


@pytest.mark.parametrize(
    ("lengths", "outputs", "sizes"),
    [
        ([256], [255], [64] * 4),
        ([256], [], [64] * 4),
        ([2048], [2047], [256] * 8),
        ([1, 3, 100, 1, 100], [204, 0, 1, 2, 3, 104], [68, 68, 69]),
        ([200], range(70, 200), [66, 134]),
        ([200], range(200), [200]),
        ([1] * 200, range(200), [200]),
        ([127], [126], [127]),
    ],
)
def test_rows_run_once_in_order_and_results_come_last(lengths, outputs, sizes):
    batch = batch_of(lengths, outputs)
    *leading, last = parts = micro_batches(batch, 2)
    assert [len(part.tokens) for part in parts] == sizes
    assert as_run(parts) == as_run([batch])
    assert last.tokens[last.outputs].tolist() == list(outputs)
    assert not any(len(part.outputs) for part in leading)


def test_one_stage_a_state_or_an_image_keeps_the_step_whole():
    batch = batch_of([256], [255])
    assert len(micro_batches(batch, 1)) == 1
    for name in ("state_in", "rope_positions", "embedded_rows"):
        assert len(micro_batches(replace(batch, **{name: batch.computed}), 2)) == 1


NOTE_RUNS = """
from selfright.backends.cpu.program import CpuProgram
run = CpuProgram.run
def noted(self, batch):
    with open({path!r}, "a") as file:
        print(len(batch.tokens), file=file)
    run(self, batch)
CpuProgram.run = noted
"""


@pytest.mark.parametrize(
    ("family", "stages"), [("llama", 2), *wide_only(("gemma3", 3), ("qwen3_moe", 2))]
)
def test_overlapped_stages_give_the_bits_of_one_rank(family, stages, tmp_path, monkeypatch):
    prompts = [{"prompt_token_ids": [7 + i % 90 for i in range(n)][::-1]} for n in (200, 5, 141)]
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=3)

    def answers(**options):
        with LLM(random_checkpoint(family), skip_tokenizer_init=True, **options) as llm:
            return [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]

    whole = answers()
    (tmp_path / "sitecustomize.py").write_text(NOTE_RUNS.format(path=str(tmp_path / "rows")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert answers(pipeline_parallel_size=stages) == whole
    most_rows = max(map(int, (tmp_path / "rows").read_text().split()))
    assert most_rows >= 200 if family == "qwen3_moe" else 64 <= most_rows < 128
