"""`selfright chat`: a terminal client for any OpenAI-compatible server."""

from __future__ import annotations

import contextlib
import os
import sys

from selfright.arguments.parser import ArgumentParser
from selfright.errors import SelfrightError
from selfright.openai_client import OpenAIClient, printable


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="selfright chat", description="Talk to a running server.")
    parser.add_argument("--url", default="http://localhost:8000/v1", help="default: %(default)s")
    parser.add_argument("--model-name", "--model", help="default: the first that the server lists")
    parser.add_argument("--api-key", help="default: VLLM_API_KEY")
    parser.add_argument("--system-prompt", help="starts the conversation")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="print one reply, and exit")
    options = parser.parse(argv)

    client = OpenAIClient(options["url"], options.get("api_key") or os.environ.get("VLLM_API_KEY"))
    model = options.get("model_name") or next(iter(client.models()))
    system = options.get("system_prompt")
    opening = [{"role": "system", "content": system}] if system else []
    if "quick" in options:
        _reply(client, model, [*opening, {"role": "user", "content": options["quick"]}])
        return 0
    return _converse(client, model, opening)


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


def _reply(client: OpenAIClient, model: str, messages: list[dict[str, str]]) -> str:
    """Prints the reply as it comes. Reasoning goes to stderr, so a pipe gets only the answer."""
    pieces = []
    chunks = client.stream("chat/completions", {"model": model, "messages": messages})
    for delta in (choice.get("delta") or {} for chunk in chunks for choice in chunk["choices"]):
        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
            print(printable(thought), end="", file=sys.stderr, flush=True)
        if piece := delta.get("content"):
            pieces.append(piece)
            _show(piece)
    _show("\n")
    return "".join(pieces)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
