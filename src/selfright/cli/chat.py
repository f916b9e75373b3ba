"""`selfright chat`: a terminal client for any OpenAI-compatible server."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import sys

from selfright.arguments.parser import ArgumentParser
from selfright.arguments.secrets import clients_key
from selfright.bench.openai_client import OpenAIClient, printable
from selfright.protocol.errors import ConfigError, SelfrightError

_MAX_PIPED_BYTES = 32 * 2**20
_READ_BYTES = 2**16
_QUIET_SECONDS = 5.0


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="selfright chat", description="Talk to a running server.")
    parser.add_argument("--url", default="http://localhost:8000/v1", help="default: %(default)s")
    parser.add_argument("--model-name", "--model", help="default: the first that the server lists")
    parser.add_argument("--api-key", help="default: VLLM_API_KEY")
    parser.add_argument("--system-prompt", help="starts the conversation")
    parser.add_argument(
        "-q", "--quick", metavar="MESSAGE", help="ask this, after any text piped in, and exit"
    )
    options = parser.parse(argv)

    client = OpenAIClient(options["url"], clients_key(options.get("api_key")))
    model = options.get("model_name") or next(iter(client.models()))
    system = options.get("system_prompt")
    opening = [{"role": "system", "content": system}] if system else []
    if "quick" in options:
        question = "\n\n".join(filter(None, [_piped_text(), options["quick"]]))
        _reply(client, model, [*opening, {"role": "user", "content": question}])
        return 0
    return _converse(client, model, opening)


def _piped_text() -> str:
    if sys.stdin.isatty():
        return ""
    descriptor, data = sys.stdin.fileno(), bytearray()
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:  # as nohup leaves it
        return ""
    if not select.select([descriptor], [], [], _QUIET_SECONDS)[0]:
        _note("Waiting for text on standard input. If none is coming, add </dev/null.")
    # A plain read would end at the first pause, if the pipe's other users made it non-blocking.
    while select.select([descriptor], [], []) and (piece := os.read(descriptor, _READ_BYTES)):
        data += piece
        if len(data) > _MAX_PIPED_BYTES:
            raise ConfigError("The text on standard input is larger than the limit of 32 MiB.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeError as error:
        raise ConfigError(f"Standard input is not text in UTF-8: {error}.") from None


def _converse(client: OpenAIClient, model: str, opening: list[dict[str, str]]) -> int:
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
        except UnicodeError as error:
            raise ConfigError(
                f"Standard input is not text in {sys.stdin.encoding}: {error}."
            ) from None
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _reply(client, model, asked)}]
            except (SelfrightError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                _note(f"\n{str(error) or 'Stopped.'}")  # that turn is forgotten


def _reply(client: OpenAIClient, model: str, messages: list[dict[str, str]]) -> str:
    """Prints the reply as it comes. Reasoning goes to stderr, so a pipe gets only the answer."""
    pieces, ending = [], None
    chunks = client.stream("chat/completions", {"model": model, "messages": messages})
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta, ending = choice.get("delta") or {}, choice.get("finish_reason") or ending
        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
            print(printable(thought), end="", file=sys.stderr, flush=True)
        if piece := delta.get("content"):
            pieces.append(piece)
            _show(piece)
    _show("\n")
    if ending == "length":
        _note("The reply was cut off: it filled the context, or reached the server's token limit.")
    elif ending in ("content_filter", "abort", "error"):
        _note(f"The reply was cut off by the server, which gave the reason {ending!r}.")
    return "".join(pieces)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
