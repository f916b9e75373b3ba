"""Settings in tokenizer_config.json, beside tokenizer.json or older files, against transformers."""

import inspect
import json
import shutil
from itertools import islice

import pytest

from selfright.frontend.requests.pooling_inputs import InputEncoder
from selfright.models.pooling.sentence_inputs import InputFormat
from selfright.protocol.errors import CheckpointError
from selfright.text.chat.prompt import render_chat
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.weights.hub.resolution import resolve
from tests.support.wide import wide_only

TEXTS = [
    "Héllo the World, 12345 中文 I'M here",
    " the [SEP] and <|im_end|> in </s>the <s> a <image> <|endoftext|> <new> x\n",
    "cafe\u0301  the",
]
OLDER = {"bert": ["vocab.txt"], "bytes": ["vocab.json", "merges.txt"]}
STRIPPING = {"content": "<|im_end|>", "lstrip": True, "rstrip": True, "special": True}
CASES = [
    ("bert", "BertTokenizer", {"do_lower_case": False}),
    ("bert", "BertTokenizerFast", {"strip_accents": False, "tokenize_chinese_chars": False}),
    ("bert", "BertTokenizer", {"split_special_tokens": True}),
    ("bert", "PreTrainedTokenizerFast", {"do_lower_case": False}),
    ("bert", "BertTokenizer", {"do_basic_tokenize": False, "never_split": ["World,"]}),
    ("bytes", "GPT2Tokenizer", {"add_prefix_space": True}),
    ("bytes", "GPT2Tokenizer", {"split_special_tokens": True}),
    ("bytes", "GPT2Tokenizer", {"add_bos_token": True, "add_eos_token": True}),
    ("bytes", "GPT2Tokenizer", {"added_tokens_decoder": {"2": STRIPPING}}),
    ("bytes", "GPT2Tokenizer", {"extra_special_tokens": {"image_token": "<image>"}}),
    ("bytes", "GPT2Tokenizer", {"extra_special_tokens": ["<image>"], "boi_token": "<new>"}),
    ("bytes", "PreTrainedTokenizerFast", {"add_prefix_space": True}),
    ("pieces", "LlamaTokenizer", {"legacy": False}),
    ("pieces", "LlamaTokenizerFast", {"legacy": True}),
    ("pieces", "LlamaTokenizer", {"add_prefix_space": False}),
    ("pieces", "PreTrainedTokenizerFast", {"legacy": False}),
]
ROLES = [f"{role}_token" for role in ("bos", "eos", "cls", "sep", "unk", "pad", "mask")]
OLDER_CASES = [
    ("bert", "BertTokenizer", {"do_lower_case": False}),
    ("bytes", "GPT2Tokenizer", {"add_bos_token": True, "add_eos_token": True}),
    ("bytes", "Qwen2Tokenizer", {}),
    ("bytes", "CodeGenTokenizer", {}),
    ("bert", "LayoutLMTokenizer", {}),
    ("bytes", "LongformerTokenizer", dict.fromkeys(ROLES, "<|im_end|>")),
]


@pytest.fixture(scope="module")
def sources(smollm, pieces_folder, tmp_path_factory):
    from tokenizers import Tokenizer as Backend
    from tokenizers import pre_tokenizers

    plain = Backend.from_file(str(smollm / "tokenizer.json"))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    folder = tmp_path_factory.mktemp("bytes")
    plain.save(str(folder / "tokenizer.json"))
    plain.model.save(str(folder))
    bert = resolve("sentence-transformers/all-MiniLM-L6-v2")
    return {"bert": bert, "bytes": folder, "pieces": pieces_folder}


def both(source, files, folder, kind, settings):
    from transformers import AutoTokenizer

    for name in files:
        shutil.copyfile(source / name, folder / name)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind} | settings))
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("source", "kind", "settings"), CASES)
def test_settings_beside_tokenizer_json(sources, source, kind, settings, tmp_path):
    ours, theirs = both(sources[source], ["tokenizer.json"], tmp_path, kind, settings)
    assert ours.special_tokens_map == theirs.special_tokens_map
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize(("source", "kind", "settings"), OLDER_CASES)
def test_settings_beside_older_files(sources, source, kind, settings, tmp_path):
    size = {"bert": 30522, "bytes": 49152}[source]
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": size + 1, "<image>": size}))
    ours, theirs = both(sources[source], OLDER[source], tmp_path, kind, settings)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_a_step_that_only_tokenizer_json_has_is_kept(smollm):
    """SmolLM2 sets digits apart first. transformers 5 builds GPT-2's rule in place of that."""
    from transformers import PreTrainedTokenizerFast

    as_saved = PreTrainedTokenizerFast(tokenizer_file=str(smollm / "tokenizer.json"))
    ours, text = Tokenizer.load(smollm), "😀 ½ ﬁ = [\n    1,  2]"
    assert ours.encode(text) == as_saved.encode(text)
    assert "ĊĠĠĠĠ" in ours.tokenize(text)


def test_another_tokenizers_ids_are_told_from_a_models_own(smollm, sources, shared_data):
    ours, other = Tokenizer.load(smollm), Tokenizer.load(sources["bert"])
    is_own = InputEncoder(InputFormat(), ours, raw_text=False).could_have_made
    with (shared_data / "wikitext2_test.txt").open() as lines:
        texts = list(islice((line for line in lines if len(line) > 1000), 20))
    for text in texts:
        ids = ours.encode(text + "😀")
        assert is_own(ids) and is_own(ids[7:-1]) and is_own(ids[:30] + ids[61:])
    passed = sum(is_own(other.encode(text, add_special_tokens=False)) for text in texts)
    assert passed <= len(texts) // 4  # and one that does not is enough to refuse a request


PIECED = ["mixtral", *wide_only("mistral3", "ministral", "ministral3")]
BYTEWISE = ["granite", *wide_only("glm", "glm4", "glm4_moe", "glm4_moe_lite", "olmo2", "olmo3")]
BYTEWISE += wide_only("minimax_m2", "mimo_v2_flash")


@pytest.mark.parametrize(
    ("model_type", "source", "kind", "prefix"),
    [
        *((name, "pieces", "LlamaTokenizer", False) for name in PIECED),
        *((name, "bytes", "GPT2Tokenizer", True) for name in BYTEWISE),
    ],
)
def test_some_model_types_overrule_the_class(sources, model_type, source, kind, prefix, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = {"add_prefix_space": prefix}
    ours, theirs = both(sources[source], ["tokenizer.json"], tmp_path, kind, settings)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


@pytest.mark.parametrize("release", ["4.45.0", "5.1.0"])
def test_fix_mistral_regex(sources, release, tmp_path):
    stored = json.loads((sources["bytes"] / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary |= {f"spare{index}": index for index in range(len(vocabulary), 100_001)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    config = {"model_type": "mistral", "transformers_version": release}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours, theirs = both(tmp_path, [], tmp_path, "LlamaTokenizer", {"fix_mistral_regex": True})
    text = "It's on YouTube, 12345/\n"
    assert ours.encode(text) == theirs.encode(text)
    assert ("ĠYouTube" in ours.tokenize(text)) == (release == "5.1.0")


def test_every_setting_of_transformers_classes_is_tried():
    import transformers

    tried = {key for _, _, settings in CASES for key in settings}
    # The vocabulary, and what changes no id.
    tried |= {"self", "kwargs", "vocab", "merges", "vocab_file", "merges_file"}
    tried |= {"_spm_precompiled_charsmap", "errors", "trim_offsets"}
    tried |= {"use_default_system_prompt", "clean_up_tokenization_spaces"}
    for kind in ("Bert", "GPT2", "Roberta", "XLMRoberta", "Llama", "Qwen2", "Qwen3_5", "Gemma"):
        names = inspect.signature(getattr(transformers, f"{kind}Tokenizer").__init__).parameters
        assert {name for name in names if not name.endswith("_token")} <= tried


@pytest.mark.parametrize(
    "settings", [{"extra_special_tokens": {"boi_token": "<new>"}}, {"boi_token": "<new>"}]
)
def test_a_template_has_the_models_own_tokens(sources, settings, tmp_path):
    settings = settings | {"chat_template": "{{ boi_token }}{{ messages[0].content }}"}
    ours, theirs = both(sources["bytes"], ["tokenizer.json"], tmp_path, "GPT2Tokenizer", settings)
    messages = [{"role": "user", "content": "hi"}]
    assert render_chat(ours, messages).text == "<new>hi"
    assert ours.apply_chat_template(messages) == dict(theirs.apply_chat_template(messages))


def test_older_files_of_another_class_are_refused(sources, tmp_path):
    with pytest.raises(CheckpointError, match="tokenizer_class, BertJapanese"):
        both(sources["bert"], ["vocab.txt"], tmp_path, "BertJapaneseTokenizer", {})
