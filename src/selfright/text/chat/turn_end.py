"""Finds the token that a chat template writes after a reply, for files that list no such thing."""

from __future__ import annotations

from selfright.protocol.errors import RequestError
from selfright.text.tokenization.tokenizer import Tokenizer

_REPLY = "probe_reply"


def turn_end(tokenizer: Tokenizer) -> int | None:
    """None unless it is a marker of its own: plain text, such as a new line, ends nothing."""
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": _REPLY}]
    try:
        text = tokenizer.template().render(chat, None, False, False, tokenizer.special_tokens_map)
    except RequestError:
        return None
    after = text.partition(_REPLY)[2].lstrip()
    markers = tokenizer.added_tokens_decoder
    found = [index for index, token in markers.items() if after.startswith(token.content)]
    return max(found, key=lambda index: len(markers[index].content), default=None)
