"""`selfright complete`: continues a text, or fills in its middle."""

from __future__ import annotations

import sys
from contextlib import closing

from selfright.arguments import values
from selfright.arguments.flags import Flag
from selfright.cli.talking import options, terminal

_OWN = [
    Flag("quick", values.text, None, "continue this, after any text piped in, and exit", "-q"),
    Flag(
        "suffix", values.text, None, "the text that follows, for a model that fills in the middle"
    ),
    Flag("max_tokens", values.size, 256, "the longest reply"),
]


def main(argv: list[str]) -> int:
    purpose = "Continue a text: on an engine of its own if MODEL is given, or else on a server."
    args, given = options.parse(argv, "complete", purpose, _OWN)
    quick, suffix = given["quick"], given["suffix"]
    # A middle goes between two texts as it is.
    ending = "" if suffix and not sys.stdout.isatty() else "\n"
    with closing(options.open_model(args, given)) as model:

        def complete(prompt: str) -> None:
            terminal.show_reply(model.complete(prompt, suffix), ending)

        model.wait_ready(chats=False)
        if quick is None and sys.stdin.isatty():
            terminal.take_turns(model.name, complete)
        elif quick is None and not suffix:
            complete(terminal.piped_text().removesuffix("\n"))  # the one that `echo` adds
        else:
            complete(terminal.piped_text() + (quick or ""))
    return 0
