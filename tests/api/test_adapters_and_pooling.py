"""The Python API's side of adapters and pooling. Their numbers are checked with the models."""

import asyncio

import numpy as np
import pytest

from benchmarks.lora import write_adapter
from selfright import LLM, AsyncEngineArgs, AsyncLLMEngine, PoolingParams, SamplingParams
from selfright.lora.request import LoRARequest
from selfright.protocol.errors import EngineDeadError, RequestError
from selfright.sampling_params import BeamSearchParams
from tests.support.checkpoints import random_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPT = [5, 6, 7]
OPTIONS = {"skip_tokenizer_init": True, "threads": 1}


@pytest.fixture(scope="module")
def base():
    return random_checkpoint("llama")


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """They share a number, as scripts written in a hurry have it."""
    root = tmp_path_factory.mktemp("adapters")
    return [
        LoRARequest(name, 1, write_adapter(base, root / name, 4, seed, gain=1))
        for seed, name in enumerate(("red", "blue"))
    ]


@pytest.fixture(scope="module")
def adapted(base):
    with LLM(base, enable_lora=True, max_loras=1, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def embedder(base):
    with LLM(base, runner="pooling", hf_overrides={"is_matryoshka": True}, **OPTIONS) as llm:
        yield llm


def tokens(outputs):
    return [tuple(output.outputs[0].token_ids) for output in outputs]


def test_each_prompt_gets_the_adapter_that_it_names(adapted, adapters):
    each = [*adapters, None]
    alone = [tokens(adapted.generate(PROMPT, GREEDY, lora_request=one))[0] for one in each]
    assert len(set(alone)) == 3
    assert tokens(adapted.generate([PROMPT] * 3, GREEDY, lora_request=each)) == alone
    found = adapted.beam_search([PROMPT] * 3, BeamSearchParams(1, 6, ignore_eos=True), each)
    assert [tuple(output.sequences[0].tokens[3:]) for output in found] == alone


def test_what_a_model_cannot_do_is_refused_with_the_flag(adapted, embedder, tmp_path):
    with pytest.raises(RequestError, match=r"adapter_config\.json"):
        adapted.generate(PROMPT, lora_request=LoRARequest("empty", 1, tmp_path))
    with pytest.raises(RequestError, match="lora_path"):
        LoRARequest("pathless", 1)
    for call in (lambda: adapted.embed(PROMPT), lambda: adapted.score(PROMPT, PROMPT)):
        with pytest.raises(RequestError, match="--runner pooling"):
            call()
    for call in (embedder.generate, embedder.classify):
        with pytest.raises(RequestError, match="embed"):
            call(PROMPT)


def test_pooling_params_shape_an_embedding(embedder):
    def embedding(prompt=PROMPT, **options):
        [output] = embedder.embed(prompt, pooling_params=PoolingParams(**options))
        return np.array(output.outputs.embedding)

    raw = embedding(use_activation=False)
    assert np.array_equal(raw, embedding(normalize=False)) and np.linalg.norm(raw) > 2
    assert embedding() == pytest.approx(raw / np.linalg.norm(raw), abs=1e-6)
    assert embedding(dimensions=8) == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]), abs=1e-6)
    assert np.array_equal(embedding([5] * 999, truncate_prompt_tokens=3), embedding([5] * 3))
    [rows] = embedder.encode(PROMPT, pooling_task="token_embed")
    assert rows.outputs.data.shape == (3, len(raw)) and rows.prompt_token_ids == PROMPT
    with pytest.raises(RequestError, match="task must be 'embed'"):
        embedding(task="classify")


def test_an_embedder_scores_by_cosine(embedder):
    texts = [[5, 6], [7], [8, 9, 10]]
    a, b, c = (np.array(output.outputs.embedding) for output in embedder.embed(texts))

    def scores(queries, documents):
        return [output.outputs.score for output in embedder.score(queries, documents)]

    assert scores(texts[0], texts) == pytest.approx([1, a @ b, a @ c], abs=1e-6)
    assert scores(texts[:2], texts[1:]) == pytest.approx([a @ b, b @ c], abs=1e-6)
    with pytest.raises(RequestError, match="2 queries and 3 documents"):
        scores(texts[:2], texts)


def test_classify_gives_a_probability_for_each_label(base):
    head = {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate("abc"))}
    with LLM(base, load_format="dummy", hf_overrides=head, **OPTIONS) as llm:
        [output] = llm.classify(PROMPT)
        [logits] = llm.classify(PROMPT, pooling_params=PoolingParams(use_activation=False))
    odds = np.exp(logits.outputs.probs)
    assert output.outputs.num_classes == 3
    assert output.outputs.probs == pytest.approx(odds / odds.sum(), abs=1e-6)


def test_the_async_engine_takes_adapters_and_pools(base, adapters, embedder):
    async def run():
        args = AsyncEngineArgs(base, runner="pooling", enable_lora=True, **OPTIONS)
        engine = AsyncLLMEngine.from_engine_args(args)
        try:
            await engine.check_health()
            assert await engine.add_lora(adapters[0])
            found = []
            for adapter in (None, adapters[0]):
                outputs = engine.encode(PROMPT, PoolingParams(), "id", lora_request=adapter)
                found += [output.outputs.data.tolist() async for output in outputs]
        finally:
            engine.shutdown()
        with pytest.raises(EngineDeadError):
            await engine.check_health()
        return found

    plain, changed = asyncio.run(run())
    assert plain == embedder.embed(PROMPT)[0].outputs.embedding != changed


def test_an_embedder_of_tokens_scores_each_query_tokens_best_match(base):
    query, document = [5, 6], [7, 6, 9]
    with LLM(base, runner="pooling", pooler_config={"task": "token_embed"}, **OPTIONS) as llm:
        asked, offered = (output.outputs.data for output in llm.encode([query, document]))
        [scored] = llm.score(query, document)
    best = [max(float(token @ other) for other in offered) for token in asked]
    assert len(best) == 2 and scored.outputs.score == pytest.approx(sum(best), abs=1e-6)
