"""From what `LLM.chat` is given to the prompts that `generate` takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from selfright.api.offline import several
from selfright.protocol.errors import RequestError

if TYPE_CHECKING:
    from selfright.text.tokenization.tokenizer import Tokenizer


def as_conversations(messages: Any) -> list[Any]:
    """One conversation or several. In a table's column, a text is what a user says."""
    entries = several("messages", messages)
    if entries is None or (entries and isinstance(entries[0], Mapping)):
        return [entries or messages]
    if isinstance(messages, list | tuple):
        are_several = not entries or any(isinstance(entry, list | tuple) for entry in entries)
        return entries if are_several else [entries]
    return [
        [{"role": "user", "content": entry}]
        if isinstance(entry, str)
        else several("messages", entry) or entry  # from Parquet, a list comes as an array
        for entry in entries
    ]


def chat_prompts(
    tokenizer: Tokenizer, conversations: Sequence[Any], **template: Any
) -> Iterator[dict[str, Any] | RequestError]:
    """A conversation that cannot be rendered has its error in its prompt's place."""
    from selfright.text.chat.prompt import render_chat

    for conversation in conversations:
        try:
            rendered = render_chat(tokenizer, conversation, **template)
        except RequestError as error:
            yield error
        else:
            images = {"multi_modal_data": {"image": rendered.images}} if rendered.images else {}
            yield {"prompt": rendered.text, **images}
