import copy
import json

import pytest
from tokenizers import AddedToken, decoders, models, normalizers, processors
from tokenizers import Tokenizer as Backend

from selfright.text.grammar.masks import new_matcher
from selfright.text.grammar.vocabulary import wrap_tokenizer
from selfright.text.markers import MARKERS
from selfright.text.tokenization.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(smollm):
    return Tokenizer.load(smollm)


@pytest.fixture(scope="session")
def reference(smollm):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm)


@pytest.fixture(scope="session")
def pieces_folder(tmp_path_factory):
    """A small tokenizer built like Llama 2's and Mistral's, whose markers are special tokens."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("i", "n"), ("▁", "a")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *map(chr, range(0x21, 0x7F)), "é", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    backend.add_special_tokens([*pieces[:3], *MARKERS, AddedToken("<|end|>", rstrip=True)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tmp_path_factory.mktemp("pieces")
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def pieces(pieces_folder):
    return Tokenizer.load(pieces_folder)


@pytest.fixture(scope="session")
def templates(shared_data):
    return {file.stem: file.read_text() for file in (shared_data / "templates").glob("*.jinja")}


@pytest.fixture(scope="session")
def with_template(pieces):
    def make(template):
        tokenizer = copy.copy(pieces)
        tokenizer.chat_template = template
        return tokenizer

    return make


@pytest.fixture(scope="session")
def vocabulary(pieces):
    """For llguidance, padded as a model's vocabulary often is."""
    return wrap_tokenizer(pieces, [pieces.eos_token_id], len(pieces) + 20)


@pytest.fixture(scope="session")
def admits(vocabulary):
    """Whether a compiled grammar lets a model write exactly this text, and then end."""

    def check(source, text):
        matcher = new_matcher(vocabulary, source)
        return matcher.consume_tokens(vocabulary.tokenize_str(text)) and matcher.is_accepting()

    return check
