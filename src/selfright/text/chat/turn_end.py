"""Finds the tokens that a chat template writes after a reply, for files that do not list them."""

from __future__ import annotations

from selfright.protocol.errors import RequestError
from selfright.text.tokenization.tokenizer import Tokenizer

_REPLY = "probe_reply"
# gpt-oss, Gemma 4, GLM, Llama 3 and Llama 4 end a reply of calls with a token of its own.
_AFTER_CALLS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>", "<|eom|>")


def turn_ends(tokenizer: Tokenizer) -> list[int | None]:
    user, reply = {"role": "user", "content": "question"}, {"role": "assistant", "content": _REPLY}
    end = _after_reply(tokenizer, [user, reply])
    if end is None:  # GLM's reply ends with the mark of the next turn
        end = _after_reply(tokenizer, [user, reply, user])
    added, source = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
    written = [spelling for spelling in _AFTER_CALLS if spelling in source]
    if "<|message|>" in source and "<|eom|>" in written:  # Muse ends its thinking with it
        written.remove("<|eom|>")
    return [end, *(index for index, token in added.items() if token.content in written)]


def _after_reply(tokenizer: Tokenizer, chat: list[dict[str, str]]) -> int | None:
    """None unless it is a marker of its own: plain text, such as a new line, ends nothing."""
    try:
        text = tokenizer.template().render(chat, None, False, False, tokenizer.special_tokens_map)
    except RequestError:
        return None
    after = text.partition(_REPLY)[2].lstrip()
    markers = tokenizer.added_tokens_decoder
    found = [index for index, token in markers.items() if after.startswith(token.content)]
    return max(found, key=lambda index: len(markers[index].content), default=None)
