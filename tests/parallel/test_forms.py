"""Each parallel form against one rank, on real processes."""

import json
import os
from functools import cache

import numpy as np
import psutil
import pytest

from selfright import LLM, SamplingParams
from selfright.protocol.errors import ConfigError
from tests.models.support import of_next_tokens, reported
from tests.parallel.quantized_checkpoints import write_quantized
from tests.support.checkpoint_recipes import IMAGE_TOKEN
from tests.support.checkpoints import random_checkpoint, reference
from tests.support.pictures import picture
from tests.support.wide import wide_only

DENSE, MOE, LATENT, HYBRID = "llama", "qwen3_moe", "deepseek_v3", "qwen3_5_moe"
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, prompt_logprobs=0)
_OPTIONS = {
    "tensor": "tensor_parallel_size",
    "pipeline": "pipeline_parallel_size",
    "data": "data_parallel_size",
    "expert": "enable_expert_parallel",
}


def answers(folder, prompt, form, **options):
    """(tokens, logprobs) for a long prompt and three short ones, run together in chunks."""
    prompts = [{"prompt_token_ids": ids} for ids in (prompt, prompt[50:70], [9], prompt[90:97])]
    options |= {_OPTIONS[name]: value for name, value in form.items()}
    others = set(psutil.Process().children())
    with LLM(folder, skip_tokenizer_init=True, max_num_batched_tokens=64, **options) as llm:
        together = list(map(reported, llm.generate(prompts, PARAMS, use_tqdm=False)))
        llm.reset_prefix_cache()
        alone = reported(llm.generate(prompts[1], PARAMS, use_tqdm=False)[0])
        ranks = set(psutil.Process().children()) - others
        assert len(ranks) == np.prod([size for name, size in form.items() if name != "expert"])
        with_torch = ["libtorch" in str(rank.memory_maps()) for rank in ranks]
        assert set(with_torch) == {os.environ.get("SELFRIGHT_BACKEND") == "torch"}
    assert_same_bits([alone], together[1:2])
    return together


def random_answers(family, form, **options):
    return answers(random_checkpoint(family), reference(family)[0].tolist(), form, **options)


@cache
def on_one_rank(family, **options):
    return random_answers(family, {}, **options)


def assert_same_bits(ours, expected):
    for (tokens, logprobs), (their_tokens, theirs) in zip(ours, expected, strict=True):
        assert tokens == their_tokens
        assert np.array_equal(logprobs, theirs)


def assert_close(ours, expected):
    for (tokens, logprobs), (their_tokens, theirs) in zip(ours, expected, strict=True):
        assert tokens == their_tokens
        assert np.abs(logprobs - theirs).max() < 1e-3


def mean_error(ours, expected):
    """Over the long prompt alone, since the outputs may part ways."""
    return np.abs(ours[0][1] - expected[0][1])[: -PARAMS.max_tokens].mean()


def named(value):
    return "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("family", "form"),
    [
        (DENSE, {"tensor": 4}),  # more ranks than KV heads
        *wide_only((MOE, {"tensor": 2}), (LATENT, {"tensor": 2}), (HYBRID, {"tensor": 2})),
        (MOE, {"tensor": 2, "expert": True, "pipeline": 2, "data": 2}),
        (LATENT, {"tensor": 4, "expert": True}),
        # Keys and per-layer embeddings cross a stage, and a norm spans the ranks' heads.
        *wide_only(("gemma4", {"tensor": 2, "pipeline": 2}), ("olmo3", {"tensor": 2})),
        (HYBRID, {"tensor": 2, "expert": True, "pipeline": 2}),
    ],
    ids=named,
)
@pytest.mark.wide(sample=2)
def test_split_layers_match_one_rank_and_transformers(family, form):
    split = random_answers(family, form, dtype="float32")
    assert_close(split, on_one_rank(family, dtype="float32"))
    tokens, theirs = reference(family)
    assert np.abs(split[0][1][: len(tokens) - 1] - of_next_tokens(theirs, tokens)).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "form", "options"),
    [
        (DENSE, {"pipeline": 2, "data": 2}, {}),
        *wide_only((MOE, {"pipeline": 2, "data": 2}, {"dtype": "float32"})),
        *wide_only((LATENT, {"pipeline": 2, "data": 2}, {"dtype": "float32"})),
        (HYBRID, {"pipeline": 3}, {"dtype": "float32"}),  # stages with no pages, and no state
        *wide_only((HYBRID, {"data": 2}, {"dtype": "float32"})),
    ],
    ids=named,
)
def test_stages_and_replicas_match_bit_for_bit(family, form, options):
    assert_same_bits(random_answers(family, form, **options), on_one_rank(family, **options))


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=["bfloat16", "int8"])
@pytest.mark.wide(sample=1)
def test_rounded_activations_stay_close(options):
    split, whole = random_answers(DENSE, {"tensor": 2}, **options), on_one_rank(DENSE, **options)
    assert mean_error(split, whole) < 0.15


@pytest.mark.parametrize(("family", "scheme"), [(MOE, "fp8"), (LATENT, "awq"), (DENSE, "gptq")])
@pytest.mark.wide(sample=1)
def test_quantized_checkpoints_split_exactly(family, scheme, tmp_path):
    config = json.loads((random_checkpoint(family) / "config.json").read_text())
    folder, prompt = write_quantized(tmp_path, config, scheme), reference(family)[0].tolist()
    whole = answers(folder, prompt, {}, dtype="float32")
    assert whole[0][1].std() > 2
    assert_close(answers(folder, prompt, {"tensor": 2}, dtype="float32"), whole)


def test_images_and_a_draft_model_run_on_the_leader_for_all_ranks():
    def answer(**options):
        prompt = {"prompt_token_ids": [9, 3, IMAGE_TOKEN, 4, *range(100, 120)]}
        prompt["multi_modal_data"] = {"image": picture(96, 160)}
        with LLM(folder, skip_tokenizer_init=True, dtype="float32", **options) as llm:
            return [reported(llm.generate(prompt, PARAMS, use_tqdm=False)[0])]

    folder = random_checkpoint(HYBRID)
    draft = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3}
    split = answer(tensor_parallel_size=2, pipeline_parallel_size=2, speculative_config=draft)
    assert_close(split, answer())


LOSE_A_PART = """
from selfright.parallel import shared_memory
add = shared_memory._add_in_order
shared_memory._add_in_order = lambda parts, out: add(parts[:-1], out)
"""


def test_the_comparison_sees_a_sum_that_misses_a_rank(tmp_path, monkeypatch):
    whole = on_one_rank(DENSE)
    (tmp_path / "sitecustomize.py").write_text(LOSE_A_PART)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert mean_error(random_answers(DENSE, {"tensor": 2}), whole) > 1


@pytest.mark.wide
def test_the_torch_back_end_over_gloo(monkeypatch):
    whole = on_one_rank(MOE, dtype="float32")
    monkeypatch.setenv("SELFRIGHT_BACKEND", "torch")
    assert_close(random_answers(MOE, {"tensor": 2, "expert": True}, dtype="float32"), whole)


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do():
    with pytest.raises(ConfigError, match=r"1, 2,? (or |and )?4"):
        LLM(random_checkpoint(DENSE), skip_tokenizer_init=True, tensor_parallel_size=3)
