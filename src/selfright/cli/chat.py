"""`selfright chat`: a conversation with a model, on its own engine or on a running server."""

from __future__ import annotations

from contextlib import closing

from selfright.arguments import values
from selfright.arguments.flags import Flag
from selfright.cli.talking import options, terminal
from selfright.cli.talking.model import Messages, Model
from selfright.protocol.errors import RequestError

_OWN = [
    Flag("quick", values.text, None, "ask this, after any text piped in, and exit", "-q"),
    Flag("system_prompt", values.text, None, "starts the conversation"),
    Flag("chat_template_kwargs", values.json_object, None, "variables for the chat template"),
    Flag("reasoning_parser", values.text, None, "default: from the chat template"),
]


def main(argv: list[str]) -> int:
    purpose = "Talk to a model: on an engine of its own if MODEL is given, or else on a server."
    args, given = options.parse(argv, "chat", purpose, _OWN)
    system = given["system_prompt"]
    with closing(options.open_model(args, given)) as model:
        conversation = _Conversation(
            model, [{"role": "system", "content": system}] if system else []
        )
        model.wait_ready(chats=True)
        if given["quick"] is None:
            terminal.take_turns(model.name, conversation.ask, conversation.clear)
        else:
            parts = [terminal.piped_text().rstrip(), given["quick"]]
            conversation.ask("\n\n".join(filter(None, parts)))
    return 0


class _Conversation:
    def __init__(self, model: Model, opening: Messages) -> None:
        self._model = model
        self._opening = self._messages = opening

    def clear(self) -> None:
        self._messages = self._opening

    def ask(self, question: str) -> None:
        """A turn that fails or is stopped is forgotten."""
        asked = [*self._messages, {"role": "user", "content": question}]
        try:
            answer = terminal.show_reply(self._model.chat(asked))
        except RequestError as error:
            if error.code == "context_length_exceeded" and self._messages is not self._opening:
                raise RequestError(f"{error} /clear starts afresh.") from None
            raise
        self._messages = [*asked, {"role": "assistant", "content": answer}]
