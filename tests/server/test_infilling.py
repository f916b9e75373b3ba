"""`suffix`, over HTTP and in `selfright complete`."""

import subprocess
import sys

import pytest

from selfright.cli.main import main
from tests.support.checkpoints import edited_copy
from tests.support.server import Server
from tests.support.traffic import COMPLETIONS, post, refusal

RENAMED = {
    "<issue_start>": "<|fim_prefix|>",
    "<issue_comment>": "<|fim_suffix|>",
    "<issue_closed>": "<|fim_middle|>",
}
BEFORE, AFTER = "def add(a, b):\n", "\nprint(add(1, 2))"


@pytest.fixture(scope="module")
def coder(tiny_model, tmp_path_factory):
    """The tiny model, with Qwen's marks in the place of three of its special tokens."""
    folder = edited_copy(tiny_model, tmp_path_factory.mktemp("coder") / "model")
    for file in folder.glob("tokenizer*.json"):
        text = file.read_text()
        for old, new in RENAMED.items():
            text = text.replace(old, new)
        file.write_text(text)
    with Server(folder, "--kv-cache-memory-bytes", "16M") as server:
        yield server


def test_the_model_reads_prefix_and_suffix_between_its_marks(coder):
    def tokens(text):
        return post(coder, "/tokenize", prompt=text)["tokens"]

    [prefix], [suffix], [middle] = map(tokens, RENAMED.values())
    body = {"prompt": [BEFORE, ""], "suffix": AFTER, "max_tokens": 3, "return_token_ids": True}
    first, second = post(coder, COMPLETIONS, **body)["choices"]
    assert first["prompt_token_ids"] == [prefix, *tokens(BEFORE), suffix, *tokens(AFTER), middle]
    assert second["prompt_token_ids"] == [prefix, suffix, *tokens(AFTER), middle]
    [end] = tokens("<file_sep>")
    ended = post(coder, COMPLETIONS, **body, allowed_token_ids=[end])["choices"][0]
    assert (ended["text"], ended["token_ids"], ended["finish_reason"]) == ("", [end], "stop")


@pytest.mark.parametrize("more", [{"echo": True}, {"truncate_prompt_tokens": 4}, {"prompt": [5]}])
def test_what_would_break_the_marks_is_refused(coder, more):
    response = coder.http.post(COMPLETIONS, json={"prompt": "a", "suffix": "b"} | more)
    assert refusal(response)["param"] == "suffix"


def test_the_command_prints_the_same_middle_with_a_server_or_without(coder, capsys, monkeypatch):
    body = {"prompt": BEFORE, "suffix": AFTER, "max_tokens": 6, "seed": 3, "top_k": 50}
    middle = post(coder, COMPLETIONS, **body)["choices"][0]["text"]
    flags = ["--suffix", AFTER, "--max-tokens", "6", "--seed", "3", "--top-k", "50"]
    words = [sys.executable, "-m", "selfright", "complete", coder.model, *flags]
    done = subprocess.run(words, input=BEFORE, capture_output=True, text=True, timeout=120)
    assert done.stdout == middle != "", done.stderr
    with open("/dev/null") as nothing:
        monkeypatch.setattr("sys.stdin", nothing)
        assert main(["complete", "--url", coder.url, "-q", BEFORE, *flags]) == 0
    assert capsys.readouterr().out == middle
