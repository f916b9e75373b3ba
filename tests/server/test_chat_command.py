"""`selfright chat`, against a real server."""

import io
import socket

from selfright.cli.main import main
from selfright.openai_client import OpenAIClient


def test_one_quick_reply_is_printed_as_the_server_sends_it(tiny, capsys, monkeypatch):
    monkeypatch.setattr(OpenAIClient, "stream", _with(structured_outputs={"choice": ["a\x1b[2Jb"]}))
    assert main(["chat", "--url", tiny.url, "--quick", "Hi"]) == 0
    assert capsys.readouterr().out == "a[2Jb\n"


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


def _with(sent=None, **fields):
    """Adds fields to each request, so that the model's reply is known."""
    stream = OpenAIClient.stream

    def with_fields(self, route, body):
        if sent is not None:
            sent.append([message["content"] for message in body["messages"]])
        return stream(self, route, body | fields)

    return with_fields
