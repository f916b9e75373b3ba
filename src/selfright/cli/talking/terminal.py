"""Reads what is typed or piped in, and prints replies."""

from __future__ import annotations

import fcntl
import os
import select
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from selfright.cli.talking.model import Reply
from selfright.protocol.errors import ConfigError, EngineDeadError, SelfrightError
from selfright.system.streams import printable

_MAX_PIPED_BYTES = 32 * 2**20
_READ_BYTES = 2**16
_QUIET_SECONDS = 5.0
_FENCE = '"""'
_HELP = f"""\
{_FENCE}     start or end a text of several lines
/help   show this
/bye    leave, as Ctrl-D does
Ctrl-C  stop a reply, or drop the line
The arrow keys edit the line, and bring earlier ones back."""


def piped_text() -> str:
    if sys.stdin.isatty():
        return ""
    descriptor, data = sys.stdin.fileno(), bytearray()
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:  # as nohup leaves it
        return ""
    if not select.select([descriptor], [], [], _QUIET_SECONDS)[0]:
        note("Waiting for text on standard input. If none is coming, add </dev/null.")
    # A plain read would end at the first pause, if the pipe's other users made it non-blocking.
    while select.select([descriptor], [], []) and (piece := os.read(descriptor, _READ_BYTES)):
        data += piece
        if len(data) > _MAX_PIPED_BYTES:
            raise ConfigError("The text on standard input is larger than the limit of 32 MiB.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise ConfigError(f"Standard input is not text in UTF-8: {error}.") from None


def take_turns(
    name: str, answer: Callable[[str], object], clear: Callable[[], None] | None = None
) -> None:
    """Answers each line until the input ends. At a terminal, a turn that fails ends only itself."""
    interactive = sys.stdin.isatty()
    commands = ["/help", "/bye", *(["/clear"] if clear else [])]
    if interactive:
        _start_line_editing()
        note(f"{printable(name)}. /help lists the commands, and /bye leaves.")
    while True:
        try:
            text = _read_turn(interactive)
            command = text.strip().lower()
            if command in ("/bye", "/exit", "/quit"):
                return
            if command == "/clear" and clear:
                clear()
                if interactive:
                    note("The conversation starts afresh.")
            elif command in ("/help", "/?"):
                note(("/clear  forget the conversation\n" if clear else "") + _HELP)
            elif interactive and _is_like_a_command(command):
                note(f"There is no command {command}. Choose from {', '.join(commands)}.")
            elif command:
                answer(_unfenced(text))
        except EOFError:
            if interactive:
                note("")
            return
        except (SelfrightError, KeyboardInterrupt) as error:
            if not interactive or isinstance(error, EngineDeadError):
                raise
            note(printable(str(error)))


def show_reply(reply: Reply, ending: str = "\n") -> str:
    """Prints it as it comes. Reasoning goes to stderr, so a pipe gets only the answer."""
    texts, reason = [], None
    with closing(reply):
        for piece in reply:
            reason = piece.finish_reason or reason
            if piece.reasoning:
                print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
            if piece.text:
                texts.append(piece.text)
                print(printable(piece.text), end="", flush=True)
    print(end=ending, flush=True)
    if reason == "length":
        note("The reply was cut off: it reached its limit of tokens, or filled the context.")
    elif reason in ("content_filter", "abort", "error"):
        note(f"The reply was cut off by the server, which gave the reason {reason!r}.")
    return "".join(texts)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _start_line_editing() -> None:
    with suppress(ImportError):  # Python can be built without it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one turn


def _read_turn(interactive: bool) -> str:
    lines = [_read_line("> " if interactive else "")]
    while interactive and _is_open(lines):
        lines.append(_read_line(". "))
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    try:
        line = input(prompt)
        line.encode()  # a terminal's bad bytes arrive as surrogates
    except UnicodeError as error:
        raise ConfigError(f"Standard input is not text in {sys.stdin.encoding}: {error}.") from None
    return line.removeprefix("\ufeff").removesuffix("\r")


def _is_open(lines: Sequence[str]) -> bool:
    text = "\n".join(lines).strip()
    return text.startswith(_FENCE) and not text[len(_FENCE) :].endswith(_FENCE)


def _unfenced(text: str) -> str:
    whole = text.strip()
    if whole.startswith(_FENCE) and not _is_open([whole]):
        return whole[len(_FENCE) : -len(_FENCE)].strip("\n")
    return text


def _is_like_a_command(text: str) -> bool:
    return text.startswith("/") and text[1:].isalpha()
