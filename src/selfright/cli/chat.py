"""`selfright chat`: a terminal client for any OpenAI-compatible server."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from selfright.arguments.parser import ArgumentParser
from selfright.errors import ConfigError, RequestFailedError, SelfrightError

_SILENCE_SECONDS = 300
# A model's words must not be able to drive the terminal.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(
                f"--url must be like http://localhost:8000/v1; got {url!r}."
            ) from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("The API key must be printable ASCII on one line.")
        self._url = parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()
        self._api_key = api_key
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")  # which no proxy can reach
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if local else None)
        )

    def first_model(self) -> str:
        with self._open("models") as reply:
            return str(json.load(reply)["data"][0]["id"])

    def deltas(self, model: str, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
        body = {"model": model, "messages": messages, "stream": True}
        with self._open("chat/completions", body) as reply:
            for line in reply:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise RequestFailedError(f"The reply broke off: {_message(line[5:])}")
                yield from (choice["delta"] for choice in chunk["choices"])
        raise RequestFailedError("The server closed the connection in the middle of its reply.")

    @contextlib.contextmanager
    def _open(self, route: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        url = f"{self._url}/{route}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=_SILENCE_SECONDS) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            advice = " Give the server's key with --api-key." if error.code == 401 else ""
            message = _message(error.read(2**16))
            raise RequestFailedError(f"{url} answered {error.code}: {message}{advice}") from None
        except (OSError, http.client.HTTPException) as error:
            raise RequestFailedError(
                f"{url} did not answer: {getattr(error, 'reason', error)}. Start a server with "
                "`selfright serve MODEL`, or name a running one with --url."
            ) from None
        except (ValueError, LookupError, TypeError):
            raise RequestFailedError(
                f"{url} does not answer as an OpenAI server does. Check --url."
            ) from None


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="selfright chat", description="Talk to a running server.")
    parser.add_argument("--url", default="http://localhost:8000/v1", help="default: %(default)s")
    parser.add_argument("--model-name", "--model", help="default: the first that the server lists")
    parser.add_argument("--api-key", help="default: VLLM_API_KEY")
    parser.add_argument("--system-prompt", help="starts the conversation")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="print one reply, and exit")
    options = parser.parse(argv)

    client = _Client(options["url"], options.get("api_key") or os.environ.get("VLLM_API_KEY"))
    model = options.get("model_name") or client.first_model()
    system = options.get("system_prompt")
    opening = [{"role": "system", "content": system}] if system else []
    if "quick" in options:
        _reply(client, model, [*opening, {"role": "user", "content": options["quick"]}])
        return 0
    return _converse(client, model, opening)


def _converse(client: _Client, model: str, opening: list[dict[str, str]]) -> int:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
        _show(f"{model}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.\n")
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return 0
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _reply(client, model, asked)}]
            except (SelfrightError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"\n{str(error) or 'Stopped.'}", file=sys.stderr)  # that turn is forgotten


def _reply(client: _Client, model: str, messages: list[dict[str, str]]) -> str:
    """Prints the reply as it comes. Reasoning goes to stderr, so a pipe gets only the answer."""
    pieces = []
    for delta in client.deltas(model, messages):
        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
            print(_CONTROLS.sub("", thought), end="", file=sys.stderr, flush=True)
        if piece := delta.get("content"):
            pieces.append(piece)
            _show(piece)
    _show("\n")
    return "".join(pieces)


def _show(text: str) -> None:
    print(_CONTROLS.sub("", text), end="", flush=True)


def _message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body[:200].decode(errors="replace")
    return _CONTROLS.sub("", text)
