"""Embeddings, classes and scores, against sentence-transformers and transformers."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfright import LLM, PoolingParams
from selfright.models.pooling.pooler import Pooling
from selfright.models.registry import context_limit, default_context, pooling_of
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.weights.checkpoint import Checkpoint
from selfright.weights.hub.resolution import resolve
from tests.models.support import EXACT, build
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.wide import wide_only

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = [np.random.default_rng(n).integers(7, 512, n).tolist() for n in (1, 7, 62, 30)]


@pytest.fixture(scope="module")
def texts(shared_data):
    """From one word to more than any of these models takes."""
    words = (shared_data / "wikitext2_test.txt").read_text().replace("<unk>", "it").split()
    return [" ".join(words[900 * at :][:n]) for at, n in enumerate([1, 9, 40, 600, 25, 70, 4, 15])]


def encoded(llm, task, prompts=PROMPTS, **params):
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    outputs = llm.encode(prompts, PoolingParams(task, **params), use_tqdm=False)
    return [output.outputs.data for output in outputs]


def randomised(model):
    import torch

    torch.manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape)
        weight.data = (
            weight + 0.2 * noise if weight.ndim == 1 else noise * 1.5 / len(noise[0]) ** 0.5
        )
    return model.eval().requires_grad_(False)


def tiny_encoder(architecture, **settings):
    import transformers

    kind = getattr(transformers, architecture)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    shape |= {"vocab_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 64}
    return randomised(kind(kind.config_class(**shape | settings)))


def run_each(model, prompts=PROMPTS):
    import torch

    with torch.no_grad():
        return [model(torch.tensor([prompt]))[0][0] for prompt in prompts]


@pytest.mark.parametrize(
    "name", [MINILM, "intfloat/e5-small-v2", *wide_only("sentence-transformers/all-mpnet-base-v2")]
)
def test_real_embedders(name, texts):
    from sentence_transformers import SentenceTransformer

    folder = resolve(name)
    with LLM(folder) as llm:
        ours = np.array(encoded(llm, "embed", texts, truncate_prompt_tokens=-1))
        [alone] = encoded(llm, "embed", texts[2:3])
    theirs = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=2)
    np.testing.assert_array_equal(alone, ours[2])
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-6)
    cosines = (ours * theirs).sum(axis=1)
    print(f"least cosine {cosines.min():.7f}")
    assert cosines.min() > 0.9999
    np.testing.assert_array_equal((ours @ ours[1]).argsort(), (theirs @ theirs[1]).argsort())


def test_a_real_cross_encoder(texts):
    from sentence_transformers import CrossEncoder

    folder, query = resolve("cross-encoder/ms-marco-MiniLM-L6-v2"), "Who was the poet Du Fu?"
    with LLM(folder) as llm:
        outputs = llm.score(query, texts, truncate_prompt_tokens=-1, use_tqdm=False)
    ours = np.array([output.outputs.score for output in outputs])
    pairs = [(query, text) for text in texts]
    theirs = CrossEncoder(str(folder), device="cpu").predict(pairs, batch_size=2)
    print(f"largest difference {np.abs(ours - theirs).max():.5f}")
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    np.testing.assert_array_equal(ours.argsort(), theirs.argsort())


@pytest.mark.parametrize(
    ("architecture", "labels", "ranks"),
    [
        ("BertForSequenceClassification", 3, {"tensor_parallel_size": 2}),
        ("RobertaForSequenceClassification", 3, {"pipeline_parallel_size": 2}),
        ("XLMRobertaForSequenceClassification", 1, {}),
    ],
)
def test_classifiers(architecture, labels, ranks, tmp_path):
    model = tiny_encoder(architecture, num_labels=labels)
    model.save_pretrained(tmp_path)
    assert context_limit(Checkpoint(tmp_path)) == (64 if architecture.startswith("Bert") else 62)
    with LLM(tmp_path, dtype="float32", skip_tokenizer_init=True, **ranks) as llm:
        raw, activated = encoded(llm, "classify", use_activation=False), encoded(llm, "classify")
    for logits, our_logits, ours in zip(run_each(model), raw, activated, strict=True):
        np.testing.assert_allclose(our_logits, logits, atol=EXACT)
        expected = logits.sigmoid() if labels == 1 else logits.softmax(0)
        np.testing.assert_allclose(ours, expected, atol=EXACT)


def test_an_encoder_with_no_pooling_files_gives_its_first_token(tmp_path):
    model = tiny_encoder("RobertaForMaskedLM", type_vocab_size=1)
    model.save_pretrained(tmp_path)
    prompts = [*PROMPTS, [9, 1, 10, 1, 1, 11]]  # its pad token takes no position
    options = {"skip_tokenizer_init": True, "hf_overrides": {"is_matryoshka": True}}
    with LLM(tmp_path, dtype="float32", **options) as llm:
        cut = encoded(llm, "embed", prompts, dimensions=24)
        each = encoded(llm, "token_embed", prompts, use_activation=False)
        np.testing.assert_array_equal(encoded(llm, "embed", prompts[:1], dimensions=24), cut[:1])
    for states, ours, all_ours in zip(run_each(model.roberta, prompts), cut, each, strict=True):
        np.testing.assert_allclose(ours, states[0, :24] / states[0, :24].norm(), atol=EXACT)
        np.testing.assert_allclose(all_ours, states, atol=EXACT)


@pytest.fixture(scope="module")
def sentence_model(tmp_path_factory):
    """As the installed sentence-transformers saves one, with a Dense module."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from transformers import AutoTokenizer

    base, folder = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("sentences")
    tiny_encoder("BertModel", vocab_size=30522).save_pretrained(base)
    AutoTokenizer.from_pretrained(resolve(MINILM)).save_pretrained(base)
    transformer = modules.Transformer(str(base), max_seq_length=48)
    parts = [transformer, modules.Pooling(64, "max"), modules.Dense(64, 40)]
    model = SentenceTransformer(modules=parts, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model, folder


def test_sentence_transformers_files_are_followed(sentence_model, texts):
    model, folder = sentence_model
    with LLM(folder, dtype="float32") as llm:
        ours = encoded(llm, "embed", texts, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(ours, model.encode(texts), atol=EXACT)
    assert (default_context(Checkpoint(folder)), context_limit(Checkpoint(folder))) == (48, 64)


METHODS = ["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@given(st.sampled_from(METHODS), st.integers(1, 300), st.lists(st.integers(0, 300), max_size=6))
def test_each_method_matches_and_chunks_change_no_bit(method, length, cuts):
    import torch
    from sentence_transformers.sentence_transformer import modules

    random = np.random.default_rng(length)
    states = random.standard_normal((length, 8), np.float32)
    # Of such different sizes that the order of a sum shows even in float64.
    states *= 10.0 ** random.integers(-12, 1, (length, 1))
    sums = []
    for chunks in ([], sorted(cuts)):
        pooling = Pooling([method], range(length), lambda x: sums.append(x) or x)
        for rows in np.split(states[pooling.positions], chunks):
            pooling.add(rows)
        result = pooling.result()
    np.testing.assert_array_equal(*sums)
    mask = torch.ones(1, length, dtype=torch.long)
    features = {"token_embeddings": torch.tensor(states)[None], "attention_mask": mask}
    expected = modules.Pooling(8, method)(features)["sentence_embedding"][0]
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(("family", "method"), [("qwen3", "LAST"), ("qwen3_5_text", "MEAN")])
def test_a_decoder_as_an_embedder(family, method):
    import torch
    from transformers import AutoModelForCausalLM

    folder = random_checkpoint(family)
    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 24, "max_num_seqs": 4}
    options |= {"runner": "pooling", "pooler_config": {"pooling_type": method}}
    with LLM(folder, dtype="float32", **options) as llm:
        ours = encoded(llm, "embed")
        [again] = encoded(llm, "embed", PROMPTS[2:3])  # alone, and with its prefix cached
    np.testing.assert_array_equal(again, ours[2])
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
    for states, actual in zip(run_each(theirs), ours, strict=True):
        pooled = states[-1] if method == "LAST" else states.mean(0)
        np.testing.assert_allclose(actual, pooled / pooled.norm(), atol=1e-4)


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_a_decoder_saved_for_pooling(head, tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(random_checkpoint("qwen2"), dtype="float32")
    model = randomised(getattr(transformers, f"Qwen2{head}")(config))
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, dtype="float32", skip_tokenizer_init=True) as llm:
        ours = encoded(llm, None, use_activation=False)
    for theirs, actual in zip(run_each(model), ours, strict=True):
        np.testing.assert_allclose(actual, theirs[-1] if head == "Model" else theirs, atol=EXACT)


def test_a_classifier_pools_the_last_token_that_is_not_padding(tmp_path):
    import transformers

    folder, settings = random_checkpoint("qwen2"), {"dtype": "float32", "pad_token_id": 2}
    config = transformers.AutoConfig.from_pretrained(folder, **settings)
    model = randomised(transformers.Qwen2ForSequenceClassification(config))
    model.save_pretrained(tmp_path)
    prompts = [[9, 10, 2], [9, 2, 10, 2, 2], [2, 2], PROMPTS[2] + [2] * 40]
    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 24, "max_num_seqs": 4}
    with LLM(tmp_path, dtype="float32", **options) as llm:
        ours, again = (encoded(llm, None, prompts, use_activation=False) for _ in range(2))
    np.testing.assert_allclose(ours, np.stack(run_each(model, prompts)), atol=EXACT)
    np.testing.assert_array_equal(ours, again)


def modules_json(*kinds, path="1_Pooling"):
    return [
        {"type": f"sentence_transformers.{kind}", "path": path if at else ""}
        for at, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", modules_json("Transformer", "Pooling", "LSTM"), "lists .*LSTM"),
        ("modules.json", modules_json("Transformer", "Pooling", path=".."), "outside its folder"),
        ("modules.json", modules_json("Transformer", "Pooling", path="x"), "x/config.json"),
        ("modules.json", {"type": 3}, "modules.json is damaged"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "median"]}, "pooling_mode is"),
        ("2_Dense/config.json", {"activation_function": "a.Custom"}, "activation_function is"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature is 2"),
        ("modules.json", [{"type": "custom_st.Transformer"}], "lists custom_st.Transformer"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type is"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 8}}, "query_expansion is"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task is"),
        ("sentence_bert_config.json", {"config_args": {"num_layers": 1}}, "config_args.num_layers"),
        ("sentence_bert_config.json", {"next_setting": 1}, "next_setting is 1"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "sentence_bert_config.json, max"),
    ],
)
def test_files_that_cannot_be_followed_are_named(sentence_model, tmp_path, file, content, message):
    folder = edited_copy(sentence_model[1], tmp_path / "model")
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=message):
        build(folder, 48)


def test_the_runner_must_suit_the_model(sentence_model):
    def spec(folder, **options):
        return pooling_of(Checkpoint(folder), EngineConfig(model=str(folder), **options))

    assert spec(random_checkpoint("llama")) is None
    with pytest.raises(ConfigError, match="BertModel cannot generate"):
        spec(sentence_model[1], runner="generate")
    with pytest.raises(ConfigError, match="needs a classification head"):
        spec(random_checkpoint("llama"), convert="classify")
