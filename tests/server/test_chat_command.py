"""`selfright chat`, against a real server and on its own engine."""

import io
import os
import socket
import subprocess
import sys
import threading

import pexpect
import psutil
import pytest

from selfright.bench.openai_client import OpenAIClient
from selfright.cli.main import main
from tests.support.server import wait_until
from tests.support.traffic import CHAT, post


@pytest.fixture(autouse=True)
def stdin(tmp_path, monkeypatch):
    """The file that standard input reads: empty, unless a test fills it."""
    (path := tmp_path / "stdin").touch()
    with path.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        yield path


def test_one_quick_reply_is_printed_as_the_server_sends_it(tiny, capsys, monkeypatch):
    monkeypatch.setattr(OpenAIClient, "stream", _with(structured_outputs={"choice": ["a\x1b[2Jb"]}))
    assert main(["chat", "--url", tiny.url, "--quick", "Hi"]) == 0
    assert capsys.readouterr() == ("a[2Jb\n", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_piped_text_is_part_of_the_question(tiny, monkeypatch, stdin, encoding):
    sent = []
    monkeypatch.setattr(OpenAIClient, "stream", _with(sent, max_tokens=1))
    stdin.write_text("Café\r\nau lait\r\n", encoding)
    assert main(["chat", "--url", tiny.url, "-q", "Translate."]) == 0
    assert sent == [["Café\nau lait\n\nTranslate."]]


def test_a_pause_in_a_non_blocking_pipe_is_not_its_end(tiny, monkeypatch):
    sent = []
    monkeypatch.setattr(OpenAIClient, "stream", _with(sent, max_tokens=1))
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.write(write_end, b"first ")
    threading.Timer(0.3, lambda: (os.write(write_end, b"last"), os.close(write_end))).start()
    with open(read_end) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert main(["chat", "--url", tiny.url, "-q", "Why?"]) == 0
    assert sent == [["first last\n\nWhy?"]]


def test_under_nohup_there_is_no_piped_text(tiny, monkeypatch):
    sent = []
    monkeypatch.setattr(OpenAIClient, "stream", _with(sent, max_tokens=1))
    with open(os.open(os.devnull, os.O_WRONLY)) as unreadable:
        monkeypatch.setattr("sys.stdin", unreadable)
        assert main(["chat", "--url", tiny.url, "-q", "Hi"]) == 0
    assert sent == [["Hi"]]


@pytest.mark.parametrize("data", [b"%PDF\xe9\xff", "Hi".encode("utf-16")])
def test_piped_bytes_that_are_not_utf_8_are_refused(tiny, capsys, stdin, data):
    stdin.write_bytes(data)
    assert main(["chat", "--url", tiny.url, "-q", "Read this."]) == 1
    assert "Standard input is not text" in capsys.readouterr().err


def test_a_reply_that_is_cut_off_says_so_beside_the_answer(tiny, capsys, monkeypatch):
    monkeypatch.setattr(OpenAIClient, "stream", _with(max_tokens=2, ignore_eos=True))
    assert main(["chat", "--url", tiny.url, "-q", "Hi"]) == 0
    printed = capsys.readouterr()
    assert "cut off" in printed.err and "cut off" not in printed.out


def test_a_real_pipe_is_read_to_its_end(tiny):
    words = [sys.executable, "-m", "selfright", "chat", "--url", tiny.url, "-q", "Sum it up."]
    done = subprocess.run(words, input="word " * 50_000, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "The prompt is too long" in done.stderr


def test_a_conversation_remembers_its_turns_until_cleared(tiny, capsys, monkeypatch):
    sent = []
    monkeypatch.setattr(OpenAIClient, "stream", _with(sent, structured_outputs={"choice": ["ok"]}))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/clear\nthree\n"))
    assert main(["chat", "--url", f"{tiny.url}/v1/", "--system_prompt", "S"]) == 0
    assert capsys.readouterr().out == "ok\n" * 3
    assert sent == [["S", "one"], ["S", "one", "ok", "two"], ["S", "three"]]


def test_a_refusal_or_a_missing_server_is_explained(tiny, capsys):
    assert main(["chat", "--url", tiny.url, "--model-name", "other", "-q", "Hi"]) == 1
    assert "404: The model 'other' does not exist" in capsys.readouterr().err
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["chat", "--url", f"127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert "selfright serve MODEL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--threads 1", "--threads cannot change a running server"),
        ("m --url 127.0.0.1:9 --quantization int8", "--quantization cannot change"),
        ("m --api-key k", "--api-key is for a server"),
        ("m --top-p 7", "top_p must be"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(capsys, line, words):
    assert main(["chat", *line.split()]) == 1
    assert words in capsys.readouterr().err


def test_at_a_terminal_its_own_engine_answers_as_a_server_does(tiny, tiny_model):
    def answer(*turns):
        roles = ("user", "assistant")
        messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(turns)]
        reply = post(tiny, CHAT, messages=messages, max_tokens=4, seed=1, temperature=0.7)
        return reply["choices"][0]["message"]["content"]

    def typed(keys):
        chat.send(keys)
        chat.expect_exact("> ")
        return chat.before.replace("\r\n", "\n")

    flags = ["--max-tokens", "4", "--seed", "1", "--temperature", "0.7", "--max-model-len", "200"]
    words = ["-m", "selfright", "chat", str(tiny_model), *flags]
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with pexpect.spawn(sys.executable, words, 120, env=environment, encoding="utf-8") as chat:
        assert "INFO" not in typed("")
        first = answer("Hi")
        assert first in typed("i\x1b[DH\r")  # the left arrow
        assert answer("Hi", first, "a\nb") in typed("\x1b[200~a\nb\x1b[201~\r")  # pasted
        assert "/clear starts afresh" in typed("word " * 200 + "\r")
        assert "/bye" in typed("/help\r") and "no command /oops" in typed("/oops\r")
        typed("/clear\r")
        assert answer("a\nb") in typed('"""a\rb"""\r')
        children = psutil.Process(chat.pid).children(recursive=True)
        assert not [c for p in (*children, psutil.Process(chat.pid)) for c in p.net_connections()]
        chat.sendline("/bye")
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0 and children
    wait_until(lambda: not any(map(_is_alive, children)), 5)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _with(sent=None, **fields):
    """Adds fields to each request, so that the model's reply is known."""
    stream = OpenAIClient.stream

    def with_fields(self, route, body):
        if sent is not None:
            sent.append([message["content"] for message in body["messages"]])
        return stream(self, route, body | fields)

    return with_fields
