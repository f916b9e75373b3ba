"""Embedded tokenizers against the originals, and against the ids that llama.cpp expects."""

import json
import unicodedata
from pathlib import Path

import pytest

from benchmarks import llama_cpp
from selfright.protocol.errors import CheckpointError
from selfright.text.tokenization.tokenizer import Tokenizer
from tests.support.wide import wide_only
from tests.weights import llama_cpp_tokens
from tests.weights.gguf_files import byte_level_metadata, write_gguf


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("llama-bpe", [128000]),
        ("llama-spm", [1]),
        ("phi-3", [1]),
        ("qwen2", []),
        ("qwen35", []),
        ("gpt-2", []),
        ("deepseek-coder", [32013]),
        ("gemma-4", [2]),
        *wide_only(("refact", []), ("starcoder", [])),
    ],
)
@pytest.mark.wide(sample=4)
def test_real_vocabularies_give_the_expected_ids(name, start):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.load(path)
    between = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(between).split(between)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        # Qwen's own tokenizer composes accents first, as ours does and llama.cpp's does not.
        if "qwen" not in name or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text) == start + ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", llama_cpp_tokens.NAMES)
def test_each_pre_tokenizer_cuts_text_where_llama_cpp_did(name, tmp_path):
    recorded = json.loads(llama_cpp_tokens.RECORDED.read_text())
    tokenizer = Tokenizer.load(llama_cpp_tokens.write_vocabulary(tmp_path / "a.gguf", name))
    ids = tokenizer.encode(llama_cpp_tokens.text_for(name))
    assert ids == [int(token) for token in recorded[name].split()]


def test_smollm_is_rebuilt_with_its_template(smollm, shared_data, tmp_path):
    template = json.loads((smollm / "tokenizer_config.json").read_text())["chat_template"]
    metadata = byte_level_metadata(smollm, "smollm") | {
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": template,
    }
    rebuilt = Tokenizer.load(write_gguf(tmp_path / "a.gguf", {}, metadata=metadata))
    original = Tokenizer.load(smollm)
    text = (shared_data / "wikitext2_test.txt").read_text()[
        :20_000
    ] + " 1234  ½ é 🦙\n\n\t<|im_end|> "
    ids = original.encode(text)
    assert rebuilt.encode(text) == ids
    assert rebuilt.decode(ids, skip_special_tokens=True) == text.replace("<|im_end|>", "")
    assert (rebuilt.eos_token_id, rebuilt.vocab_limit) == (2, 49152)
    chat = [{"role": "user", "content": "Hello"}]
    assert rebuilt.apply_chat_template(chat) == original.apply_chat_template(chat)


def test_an_unknown_pre_tokenizer_is_refused_by_name(tmp_path):
    metadata = {"model": "gpt2", "pre": "novel", "tokens": ["a"], "token_type": [1]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    with pytest.raises(CheckpointError, match=r"'novel'.*--tokenizer"):
        Tokenizer.load(write_gguf(tmp_path / "a.gguf", {}, metadata=metadata))
