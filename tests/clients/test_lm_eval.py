"""lm-eval's local-completions, with our tokenizer routes, on a few questions of GSM8K."""

import math
import os

from benchmarks.workspace import shared_file

QUESTIONS = 3


def test_generation_and_loglikelihood(tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    gsm8k = shared_file("data/gsm8k_test.jsonl")
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(gsm8k)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": " {{answer}}",
    }
    solve = {
        "task": "solve",
        "doc_to_text": "Question: {{question}}\nAnswer: First,",
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["Question:", "\n\n"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    score = {
        "task": "score",
        "output_type": "loglikelihood",
        "metric_list": [
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}
        ],
    }
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={
            "model": "model",
            "base_url": f"{os.environ['OPENAI_BASE_URL']}/completions",
            "auth_token": os.environ["OPENAI_API_KEY"],
            "tokenizer_backend": "remote",
            "batch_size": QUESTIONS,
        },
        tasks=[shared | solve, shared | score],
        task_manager=TaskManager(include_defaults=False),
        limit=QUESTIONS,
        bootstrap_iters=0,
    )
    answers = [sample["filtered_resps"][0] for sample in results["samples"]["solve"]]
    assert len(answers) == QUESTIONS and all(answer.strip() for answer in answers)
    assert len(results["samples"]["score"]) == QUESTIONS
    for sample in results["samples"]["score"]:
        [(loglikelihood, _)] = sample["filtered_resps"]
        # Misaligned logprobs would be near chance: 10.8 nats a token, or about 4 a character.
        assert math.isfinite(loglikelihood) and -1.5 < loglikelihood / len(sample["target"]) < 0
