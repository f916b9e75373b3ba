"""Folders with only tokenizer.model or tekken.json, against transformers' reading of them."""

import base64
import io
import json
import random

import pytest

from selfright.protocol.errors import CheckpointError
from selfright.text.tokenization.spelling import BYTE_OF
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.weights.gguf.tokenizer import TEKKEN

# Not <spare>: once that piece is renamed, transformers gives its old name an id past the model's.
WORDS = [
    *("the", " the", " of", "Hello", " ", "  ", "\n", "\t", "12345", " é", "e\u0301", "中文", "🦙"),
    *("ﬁ", "<s>", "</s>", "<unk>", "[INST]", "<turn>", "<new>", "<|end|>", "<mask>"),
]
_RANDOM = random.Random(0)
TEXTS = ["", *("".join(_RANDOM.choices(WORDS, k=_RANDOM.randint(1, 7))) for _ in range(100))]
SIZE = 700
PIECES = {
    "llama": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    },
    "unigram": {"model_type": "unigram"},
}
PIECES["gemma"] = PIECES["llama"] | {"add_dummy_prefix": False}


def listed(tokens, **flags):
    entries = {index: {"content": text, "special": True} | flags for index, text in tokens.items()}
    return {"added_tokens_decoder": entries}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GEMMA = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
ADDED = listed({1: "<s>", 2: "</s>", SIZE: "<new>"}, normalized=False)
CASES = [
    ("llama", "llama", {}),
    ("llama", "llama", LLAMA),
    ("llama", "llama", LLAMA | ADDED | {"add_bos_token": True, "legacy": True}),
    ("llama", "llama", LLAMA | {"add_prefix_space": False, "add_eos_token": True}),
    ("llama", "llama", LLAMA | {"additional_special_tokens": ["<new>"]}),
    ("llama", "mistral", LLAMA | ADDED | {"add_bos_token": True, "legacy": False}),
    ("llama", "phi3", LLAMA | listed({4: "<|end|>", SIZE: "<new>"}, rstrip=True, normalized=True)),
    ("gemma", "gemma3_text", GEMMA | {"add_bos_token": True}),
    ("gemma", "gemma3_text", {}),
    ("unigram", "granite", {}),
    ("unigram", "xlm-roberta", {}),
]


@pytest.fixture(scope="module")
def trained(shared_data):
    import sentencepiece

    lines = (shared_data / "wikitext2_test.txt").read_text()[:30_000].splitlines()
    models = {}
    for name, options in PIECES.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=(file := io.BytesIO()),
            vocab_size=SIZE,
            control_symbols=["[INST]", "<spare>"],
            user_defined_symbols=["<turn>"],
            num_threads=1,
            minloglevel=2,
            **options,
        )
        models[name] = file.getvalue()
    return models


def assert_as_in_transformers(folder, model_type, settings, prose):
    from transformers import AutoTokenizer

    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in [*TEXTS, prose]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        for skip in (False, True):
            options = {"skip_special_tokens": skip}
            assert ours.decode(ids, **options) == theirs.decode(ids, **options), text


@pytest.fixture(scope="module")
def prose(shared_data):
    return (shared_data / "wikitext2_test.txt").read_text()[30_000:34_000]


@pytest.mark.parametrize(("source", "model_type", "settings"), CASES)
def test_a_sentencepiece_model(trained, source, model_type, settings, prose, tmp_path):
    name = "sentencepiece.bpe.model" if model_type == "xlm-roberta" else "tokenizer.model"
    (tmp_path / name).write_bytes(trained[source])
    assert_as_in_transformers(tmp_path, model_type, settings, prose)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_sentencepiece_model_with_added_tokens_json(trained, model_type, prose, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(trained["llama"])
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|end|>": SIZE + 1, "<new>": SIZE}))
    assert_as_in_transformers(tmp_path, model_type, LLAMA | {"eos_token": "<|end|>"}, prose)


@pytest.fixture(scope="module")
def ranked(smollm):
    """All bytes, and then the first of SmolLM2's longer tokens."""
    vocabulary = json.loads((smollm / "tokenizer.json").read_text())["model"]["vocab"]
    longer = [text for text in sorted(vocabulary, key=vocabulary.get)[17:2500] if len(text) > 1]
    tokens = [bytes([byte]) for byte in range(256)] + [bytes(map(BYTE_OF.get, t)) for t in longer]
    return [base64.b64encode(token).decode() for token in tokens]


def tekken(ranked, markers):
    config = {"pattern": TEKKEN, "default_vocab_size": 2000, "default_num_special_tokens": 30}
    saved = {"config": config, "vocab": [{"token_bytes": token} for token in ranked]}
    if markers:
        saved["special_tokens"] = [{"rank": i, "token_str": t} for i, t in enumerate(markers)]
    return json.dumps(saved)


@pytest.mark.parametrize(
    "settings", [{}, LLAMA | {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}]
)
def test_tekken(ranked, settings, prose, tmp_path):
    (tmp_path / "tekken.json").write_text(tekken(ranked, ["<unk>", "<s>", "</s>", "[INST]"]))
    assert_as_in_transformers(tmp_path, "mistral", settings, prose)


def test_the_first_tekken_files_list_no_markers(ranked, tmp_path):
    (tmp_path / "tekken.json").write_text(tekken(ranked, None))
    ids = Tokenizer.load(tmp_path).encode("<s>[INST]a[/INST][TOOL_CALLS]<SPECIAL_20>")
    assert ids == [1, 3, 30 + ord("a"), 4, 9, 20]


def test_llama_3s_tokenizer_model_is_tiktokens(ranked, prose, tmp_path):
    lines = "".join(f"{token} {rank}\n" for rank, token in enumerate(ranked))
    (tmp_path / "tokenizer.model").write_text(lines)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(listed({len(ranked) + 1: "<new>"})))
    ours = Tokenizer.load(tmp_path)
    assert ours.tokenize(" the<new>") == ["Ġthe", "<new>"]
    assert ours.encode("a<new>") == [ord("a"), len(ranked) + 1]
    assert ours.decode(ours.encode(prose)) == prose


def test_kimis_tiktoken_model_cuts_words_at_capitals_and_at_chinese(ranked, prose, tmp_path):
    whole = [base64.b64encode(word.encode()).decode() for word in ("theThe", "the中", "中")]
    lines = "".join(f"{token} {rank}\n" for rank, token in enumerate([*ranked, *whole]))
    (tmp_path / "tiktoken.model").write_text(lines)
    think = len(ranked) + 5
    settings = listed({think: "<think>"}, special=False) | {"tokenizer_class": "TikTokenTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer.load(tmp_path)
    assert ours.tokenize("theThe") == ["the", "The"]
    assert ours.encode("the中<think>") == [*ours.encode("the"), len(ranked) + 2, think]
    assert ours.decode([think], skip_special_tokens=True) == "<think>"
    assert ours.decode(ours.encode(prose)) == prose


def test_a_damaged_file_is_named(trained, tmp_path):
    whole = trained["llama"]
    for data in (b"", whole[:999], whole[:-9], b"{}", b"version https://git-lfs.github.com/spec"):
        (tmp_path / "tokenizer.model").write_bytes(data)
        with pytest.raises(CheckpointError, match=r"tokenizer\.model is not a valid tokenizer"):
            Tokenizer.load(tmp_path)
