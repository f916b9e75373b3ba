import json
import shutil
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfright.protocol.errors import CheckpointError, ConfigError, RequestError
from selfright.text.tokenization.tokenizer import Tokenizer

TEXTS = ["Hello, world!", "  two  blanks\n\n\ttab", "naïve 日本語 🙂", "", "a<|im_end|>b , c ."]
CHAT = [{"role": "user", "content": "Hi"}]
NAMES = [
    *(
        f"{role}_token{tail}"
        for role in ("bos", "eos", "pad", "unk", "sep")
        for tail in ("", "_id")
    ),
    "special_tokens_map",
    "all_special_tokens",
    "all_special_ids",
    "vocab_size",
]


def load_reference(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def assert_same(ours, theirs, texts):
    assert {n: getattr(ours, n) for n in NAMES} == {n: getattr(theirs, n) for n in NAMES}
    assert len(ours) == len(theirs)
    for text in texts:
        for special in (True, False):
            ids = ours.encode(text, add_special_tokens=special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(ids, special) == theirs.decode(ids, special)
        assert ours.tokenize(text) == theirs.tokenize(text)
        assert ours(text, max_length=3, truncation=True) == dict(
            theirs(text, max_length=3, truncation=True)
        )


def test_a_byte_level_tokenizer_matches_transformers(tokenizer, reference, shared_data):
    wikitext = (shared_data / "wikitext2_test.txt").read_text()[:20000]
    assert_same(tokenizer, reference, [*TEXTS, wikitext])
    assert tokenizer.chat_template == reference.chat_template
    assert tokenizer.model_max_length == reference.model_max_length
    assert tokenizer.get_vocab() == reference.get_vocab()
    assert tokenizer.get_added_vocab() == reference.get_added_vocab()


def test_a_sentencepiece_tokenizer_matches_transformers(pieces, pieces_folder):
    assert_same(pieces, load_reference(pieces_folder), [*TEXTS, "the<s> the [TOOL_CALLS]"])


OPT_TOKEN = {"content": "<|im_end|>", "normalized": True, "__type": "AddedToken"}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"model_max_length": 1024}),
        ("opt", {"add_bos_token": True, "bos_token": OPT_TOKEN, "eos_token": OPT_TOKEN}),
    ],
)
def test_vocab_with_merges_matches_transformers(smollm, tmp_path, model_type, settings):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(smollm / name, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer.load(tmp_path)
    assert_same(ours, load_reference(tmp_path), TEXTS)
    assert ours.encode("") == ([2] if model_type == "opt" else [])


@pytest.mark.parametrize(
    "call",
    [
        lambda t: dict(t(TEXTS)),
        lambda t: dict(t(TEXTS, padding=True)),
        lambda t: dict(t(TEXTS[0], padding="max_length", max_length=9)),
        lambda t: t(TEXTS[0]).input_ids,
        lambda t: t(TEXTS[0], return_tensors="np").input_ids.tolist(),
        lambda t: t.decode(t.encode(TEXTS[0], return_tensors="np")[0]),
        lambda t: t.decode(100),
        lambda t: t.decode([[100, 200], [300]]),
        lambda t: t.batch_decode([[100, 2], [300]], skip_special_tokens=True),
        lambda t: t.batch_decode([100, 200]),
        lambda t: t.convert_ids_to_tokens([2, 300], skip_special_tokens=True),
        lambda t: t.convert_tokens_to_ids(["Ġthe", "no such token"]),
        lambda t: t.convert_tokens_to_string(["Ġthe", "re"]),
        lambda t: dict(t.apply_chat_template(CHAT, add_generation_prompt=True)),
        lambda t: t.apply_chat_template(CHAT, return_dict=False),
        lambda t: t.apply_chat_template([CHAT, CHAT], tokenize=False),
        lambda t: t.apply_chat_template(CHAT, tokenize=False, continue_final_message=True),
    ],
)
def test_what_scripts_call_matches_transformers(tokenizer, reference, call):
    assert call(tokenizer) == call(reference)


def test_scripts_may_set_the_pad_token(pieces_folder):
    tokenizer = Tokenizer.load(pieces_folder)
    with pytest.raises(ValueError, match="no pad_token"):
        tokenizer(["a", "a a"], padding=True)
    tokenizer.pad_token_id, tokenizer.padding_side = tokenizer.eos_token_id, "left"
    assert tokenizer.pad_token == "</s>"
    assert tokenizer(["a", "a a"], padding=True).input_ids[0][:2] == [2, 1]


@given(text=st.text())
def test_token_bytes_spell_the_text(tokenizer, pieces, text):
    text = text.replace("▁", "")
    ids = tokenizer.encode(text)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace") == tokenizer.decode(
        ids
    )
    ids = pieces.encode(text, add_special_tokens=False)
    assert b"".join(map(pieces.token_bytes, ids)).decode().removeprefix(" ") == text


def test_ids_past_the_vocabulary_have_no_text(tokenizer):
    assert tokenizer.vocab_limit == 49152
    assert tokenizer.token_text(49152) == ""
    for token_id in (49152, -1, 2**70):
        with pytest.raises(KeyError, match=str(token_id)):
            tokenizer.token_bytes(token_id)


def test_a_lone_surrogate_is_a_request_error(tokenizer):
    with pytest.raises(RequestError, match=r"prompt .* U\+D83D"):
        tokenizer.encode_prompt("half \ud83d", 100)


@pytest.mark.parametrize("unit", ["some words ", " ", "a", "🙂"])
def test_a_huge_prompt_is_refused_after_reading_little_of_it(tokenizer, monkeypatch, unit):
    read = []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda t, *a: read.append(len(t[0])) or encode(t, *a))
    with pytest.raises(RequestError, match=r"4096 tokens.*at least") as refusal:
        tokenizer.encode_prompt(unit * (20_000_000 // len(unit)), 4096)
    assert refusal.value.code == "context_length_exceeded"
    assert sum(read) < 500_000


@pytest.mark.parametrize("unit", ["international ", " ", "=" * 63 + "\n"])
def test_a_long_prompt_that_just_fits_is_never_refused(tokenizer, unit):
    text = unit * (270_000 // len(unit))
    ids = tokenizer.encode(text)
    assert tokenizer.encode_prompt(text, len(ids)) == ids


def test_blanks_that_a_token_swallows_do_not_count(pieces):
    assert len(pieces.encode_prompt("<|end|>" + " " * 300_000 + "a", 10)) < 10


def test_keeping_the_last_tokens_of_a_huge_prompt(tokenizer):
    text = "one two three " * 1_000_000 + "end"
    assert tokenizer.encode_prompt(text, 100, keep=50) == tokenizer.encode(text[-999:])[-50:]


def test_other_threads_run_while_a_text_is_encoded(tokenizer):
    encoding = threading.Thread(target=tokenizer.encode, args=("some words " * 50_000,))
    encoding.start()
    turns = 0
    while encoding.is_alive():
        encoding.join(0.001)
        turns += 1
    assert turns > 10  # were the GIL held, there would be two or three


@pytest.fixture
def folder(pieces_folder, tmp_path):
    return shutil.copytree(pieces_folder, tmp_path / "model")


def test_where_templates_come_from(folder):
    def rendered(option=None, **arguments):
        return Tokenizer.load(folder, option).apply_chat_template(CHAT, tokenize=False, **arguments)

    with pytest.raises(RequestError, match="--chat-template"):
        rendered()
    named = [{"name": name, "template": name.upper()} for name in ("default", "tool_use", "rag")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert [rendered(), rendered(tools=[{}]), rendered(chat_template="rag")] == [
        "DEFAULT",
        "TOOL_USE",
        "RAG",
    ]
    (folder / "chat_template.jinja").write_text("FILE")
    assert rendered() == "FILE"
    assert rendered("{{ messages[0].content }}") == "Hi"
    with pytest.raises(ConfigError, match=r"--chat-template.*missing\.jinja"):
        rendered("missing.jinja")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{", r"tokenizer\.json is not a valid tokenizer"),
        ("tokenizer.json", None, "holds no tokenizer.*--tokenizer"),
        ("tokenizer_config.json", "[", r"tokenizer_config\.json cannot be read"),
        ("tokenizer_config.json", '{"eos_token": 5}', "special tokens"),
    ],
)
def test_damaged_files_are_named(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        Tokenizer.load(folder)
