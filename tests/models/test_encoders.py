"""Each encoder family, as an embedder and with each head, against transformers."""

import json
import shutil

import numpy as np
import pytest

from selfright import LLM
from selfright.protocol.errors import CheckpointError, RequestFailedError
from selfright.protocol.messages import Pooling, SequenceSpec
from selfright.weights.hub.resolution import resolve
from tests.models.support import build
from tests.models.test_pooling import EXACT, encoded, run_each, tiny_encoder
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.server import Server
from tests.support.step_loop import Client, start_loop
from tests.support.wide import WIDE, wide_only

# The longest passes MPNet's farthest bucket, and a span of attention. Token 1 is MPNet's padding.
PROMPTS = [np.random.default_rng(n).integers(7, 512, n).tolist() for n in (1, 7, 290, 30)]
PROMPTS.append([9, 1, 10, 1, 1, 11])
TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {
    "Bert": {},
    "DistilBert": {"hidden_dim": 96},
    "MPNet": {},
    "ModernBert": {"num_hidden_layers": 4, "local_attention": 10, "classifier_pooling": "mean"},
    "NomicBert": {},
    "Gte": {},
}
BROKEN_TOKEN = 999
NER = "dslim/bert-base-NER"
NEWS = "Zoë Wolfgang-Okonkwo 🙂 left  New York for Angela Merkel Barack Obama's Deutsche Bahn."


def saved(architecture, folder, **settings):
    model = tiny_encoder(architecture, max_position_embeddings=300, **TOKENS | settings)
    model.save_pretrained(folder)
    return model


def pooled(folder, task, together=True, **options):
    pooling = Pooling(task=task, activation=False)
    specs = [SequenceSpec(id=id, prompt=ids, pooling=pooling) for id, ids in enumerate(PROMPTS)]
    client = Client(start_loop(folder, max_num_seqs=8 if together else 1, **options))
    results = [reply.pooled for reply in client.run(*specs)]
    return [np.frombuffer(each.values, np.float32).reshape(each.shape) for each in results]


def assert_match(ours, model):
    for actual, expected in zip(ours, run_each(model, PROMPTS), strict=True):
        np.testing.assert_allclose(actual, expected, atol=EXACT)


def assert_same_bits_in_int8(folder):
    alone = pooled(folder, "token_embed", together=False, quantization="int8")
    together = pooled(folder, "token_embed", quantization="int8", threads=2)
    assert [each.tobytes() for each in alone] == [each.tobytes() for each in together]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("head", "task"),
    [
        ("Model", "token_embed"),
        ("ForSequenceClassification", "classify"),
        ("ForTokenClassification", "token_classify"),
    ],
)
def test_every_form_matches(family, head, task, tmp_path):
    model = saved(family + head, tmp_path, num_labels=3, **FAMILIES[family])
    assert_match(pooled(tmp_path, task, dtype="float32"), model)
    if head == "Model":
        assert_same_bits_in_int8(tmp_path)


def test_a_decoder_classifies_tokens(tmp_path):
    model = saved("Qwen3ForTokenClassification", tmp_path, num_key_value_heads=2, head_dim=16)
    assert_match(
        pooled(tmp_path, "token_classify", dtype="float32", max_num_batched_tokens=50), model
    )


def test_embedding_gemma(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    settings = {"head_dim": 16, "num_key_value_heads": 2, "query_pre_attn_scalar": 16}
    settings |= {"use_bidirectional_attention": True, "sliding_window": 12, "layer_types": kinds}
    model = saved("Gemma3TextModel", tmp_path, **settings)
    assert_match(pooled(tmp_path, "token_embed", dtype="float32"), model)
    assert_same_bits_in_int8(tmp_path)


NOMIC = {
    "architectures": ["NomicBertModel"],
    "n_embd": 64,
    "n_inner": 96,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 8192,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 0.01,
    "max_trained_positions": 300,
    "rotary_emb_base": 300,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "fused_bias_fc": True,
    "fused_dropout_add_ln": True,
    "scale_attn_weights": True,
    "prenorm": False,
    "qkv_proj_bias": False,
    "use_flash_attn": True,
    "vocab_size": 512,
}
GTE = {
    "architectures": ["NewModel"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "max_position_embeddings": 300,
    "type_vocab_size": 0,
    "rope_theta": 100,
    "rope_scaling": {"type": "ntk", "factor": 8.0},
    "pack_qkv": True,
    "position_embedding_type": "rope",
    "layer_norm_type": "layer_norm",
}
MODERN = {
    "architectures": ["ModernBertForMaskedLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "max_position_embeddings": 300,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 700.0,
    "local_rope_theta": 50.0,
    "local_attention": 16,
    "position_embedding_type": "absolute",
    "layer_norm_eps": 1e-5,
    "decoder_bias": True,
}
OLDER = {
    "NomicBertModel": (NOMIC, {"layer_norm_eps": 0.01, "rope_theta": 300.0}),
    "GteModel": (
        GTE,
        {
            "type_vocab_size": 0,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 800.0, "factor": 8**0.125},
        },
    ),
    "ModernBertModel": (MODERN, {key: MODERN[key] for key in MODERN if "l_" in key}),
}


@pytest.mark.parametrize("architecture", OLDER)
def test_a_config_in_its_publishers_first_spelling(architecture, tmp_path):
    config, meaning = OLDER[architecture]
    model = saved(architecture, tmp_path, **meaning)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_match(pooled(tmp_path, "token_embed", dtype="float32"), model)


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (NOMIC, "prenorm", True),
        (NOMIC, "moe_every_n_layers", 2),
        (NOMIC, "rotary_emb_interleaved", True),
        (GTE, "logn_attention_scale", True),
        (MODERN, "layer_types", ["chunked_attention"] * 2),
    ],
)
def test_what_an_encoder_lacks_is_named(config, key, value, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(CheckpointError, match=key):
        build(tmp_path, load_format="dummy")


PAIR_TEMPLATE = (
    "<|im_start|>Query: {{ messages[0].content }}\nDocument: {{ messages[1].content }}<|im_end|>"
)


@pytest.mark.parametrize("template", [PAIR_TEMPLATE, *wide_only(None)])
def test_qwen3_as_a_reranker(template, tmp_path):
    """As vLLM's users start Qwen3-Reranker."""
    import torch
    import transformers

    folder = edited_copy(random_checkpoint("llama", tokenizer=True), tmp_path / "model")
    shape = {"vocab_size": 49152, "num_key_value_heads": 2, "head_dim": 16}
    model = saved("Qwen3ForCausalLM", folder, tie_word_embeddings=True, **shape)
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
    documents = [" Cork floats.", " Lead sinks."]
    with LLM(folder, dtype="float32", hf_overrides=overrides, chat_template=template) as llm:
        outputs = llm.score("What floats?", documents, use_tqdm=False)
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    form = "<|im_start|>Query: {}\nDocument: {}<|im_end|>" if template else "{}{}"
    for document, output in zip(documents, outputs, strict=True):
        ids = tokenizer(form.format("What floats?", document)).input_ids
        logits = model(torch.tensor([ids])).logits[0, -1]
        expected = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
        assert abs(output.outputs.score - expected) < EXACT


def test_qwen3_embedding(tmp_path):
    """As it is published: named as a language model, with no head and no prefix on its tensors."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = edited_copy(random_checkpoint("llama", tokenizer=True), tmp_path / "base")
    saved("Qwen3Model", base, vocab_size=49152, num_key_value_heads=2, head_dim=16)
    parts = [modules.Transformer(str(base)), modules.Pooling(64, "lasttoken"), modules.Normalize()]
    model = SentenceTransformer(modules=parts, prompts={"query": "Instruct: find\nQuery:"})
    model.save(str(tmp_path / "saved"), create_model_card=False)
    published = {"architectures": ["Qwen3ForCausalLM"]}
    folder = edited_copy(tmp_path / "saved", tmp_path / "model", lambda c: c.update(published))
    with LLM(folder, dtype="float32") as llm:
        [ours] = encoded(llm, "embed", [NEWS], input_type="query")
    np.testing.assert_allclose(ours, model.encode_query(NEWS), atol=EXACT)


def tagger(folder):
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    shape = {"vocab_size": 30522, "id2label": dict(enumerate(labels)), "num_hidden_layers": 1}
    model = saved("BertForTokenClassification", folder, **shape)
    model.bert.embeddings.word_embeddings.weight *= 20  # or all words would get one label
    model.bert.embeddings.LayerNorm.weight *= 3
    model.bert.encoder.layer[0].attention.output.dense.weight *= 0.1
    model.bert.embeddings.word_embeddings.weight[BROKEN_TOKEN] = np.nan
    model.save_pretrained(folder)
    source = resolve("sentence-transformers/all-MiniLM-L6-v2")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    return folder


@pytest.mark.parametrize("name", ["random", *wide_only(NER)])
def test_entities_and_offsets_are_those_of_the_pipeline(name, tmp_path):
    import transformers

    folder = tagger(tmp_path) if name == "random" else resolve(name)
    with Server(folder) as server:

        def ask(given, status=200, **fields):
            response = server.http.post("/pooling", json={"input": given, **fields})
            assert response.status_code == status, response.text
            return response.json()

        ours, _ = ask([NEWS, "Paris"])["data"]
        cuts = {
            side: ask(NEWS, truncate_prompt_tokens=6, truncation_side=side)["data"][0]["offsets"]
            for side in ("left", "right")
        }
        assert "offsets" not in ask([101, 2000, 102])["data"][0]
        if name == "random":
            failure = ask([[101, 102], [101, BROKEN_TOKEN, 102]], 500)["error"]["message"]
            assert "At index 1: " in failure and "NaN" in failure
        for bad in ("", "word " * 600):
            assert "At index 2: " in ask(["Paris", "Rome", bad], 400)["error"]["message"]

    pipeline = transformers.pipeline("ner", str(folder), aggregation_strategy="first")
    offsets = pipeline.tokenizer(NEWS, return_offsets_mapping=True).offset_mapping[1:-1]
    assert ours["offsets"] == [None, *map(list, offsets), None]
    assert cuts["right"][1:-1] == ours["offsets"][1:5] and cuts["left"][1:] == ours["offsets"][-5:]
    [logits] = run_each(pipeline.model, [pipeline.tokenizer(NEWS).input_ids])
    print("largest difference", np.abs(ours["data"] - logits.softmax(-1).numpy()).max())
    np.testing.assert_allclose(ours["data"], logits.softmax(-1), atol=EXACT)
    theirs = pipeline(NEWS)
    assert len(theirs) > 3
    for entity, expected in zip(ours["entities"], theirs, strict=True):
        start, end = expected["start"], expected["end"]
        score = pytest.approx(expected["score"], abs=EXACT)
        place = {"start": start, "end": end, "text": NEWS[start:end]}
        assert entity == {"label": expected["entity_group"], "score": score, **place}


def test_an_input_that_fails_in_the_model_is_named(tmp_path):
    with LLM(tagger(tmp_path)) as llm, pytest.raises(RequestFailedError, match=r"^Prompt 1 of 2: "):
        encoded(llm, None, [[101, 102], [101, BROKEN_TOKEN, 102]])


if WIDE:

    @pytest.mark.parametrize("family", ["MPNet", "ModernBert"])
    def test_split_over_ranks(family, tmp_path):
        model = saved(f"{family}Model", tmp_path, **FAMILIES[family])
        options = {"dtype": "float32", "skip_tokenizer_init": True, "tensor_parallel_size": 2}
        with LLM(tmp_path, **options) as llm:
            assert_match(encoded(llm, "token_embed", PROMPTS, use_activation=False), model)

    def test_real_distilbert():
        import transformers

        folder = resolve("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        texts = ["A warm and funny film.", "Not as bad as it is long, nor as good.", NEWS]
        with LLM(folder) as llm:
            ours = np.array(encoded(llm, "classify", texts, use_activation=False))
        pipeline = transformers.pipeline("text-classification", str(folder))
        theirs = np.stack(run_each(pipeline.model, pipeline.tokenizer(texts).input_ids))
        print("largest difference", np.abs(ours - theirs).max())
        np.testing.assert_allclose(ours, theirs, atol=EXACT)
