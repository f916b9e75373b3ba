"""Keeps untrusted text from becoming control tokens in a chat's prompt.

A break is put into each control token that they typed, so the template does not see the token
either. Once it has rendered, the breaks are taken out and their places go to the tokenizer.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, chain, groupby
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, proxy

from selfright.protocol.errors import RequestError
from selfright.text.markers import MARKERS
from selfright.text.templates.template import ChatTemplate, Message, TemplateLimitError
from selfright.text.tokenization.control_tokens import ControlTokens, QuotingText

if TYPE_CHECKING:
    from selfright.text.tokenization.tokenizer import Tokenizer

# Digits pass unchanged through a template's filters. It is fixed, so that prompts repeat, and need
# not be secret: whoever types it only makes one more break.
_BREAK = str(int.from_bytes(hashlib.sha256(b"break").digest()[:10], "big"))
_MOST_BREAKS = 2**17
_PIECE = 2**17  # characters for one search, which holds the interpreter's lock
_DELETION = re.compile(r"""replace\(\s*(["'])([^"']{2,64})\1\s*,\s*(?:""|'')""")


class _Finder:
    """Finds any of many tokens, in time linear in the text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        ordered = sorted(tokens)
        starts = (f"{re.escape(first)}(?={_any_of(rest)})" for first, rest in _by_initial(ordered))
        self._pattern = re.compile("|".join(starts) or "(?!)")
        self._longest = max(map(len, ordered), default=1)
        self._beginnings = {token[:length] for token in ordered for length in range(1, len(token))}

    def breaks(self, text: str) -> Iterator[int]:
        """The place after each token's first character. The next text may finish a last one."""
        for start in range(0, len(text), _PIECE):
            for found in self._pattern.finditer(text, start, start + _PIECE + self._longest):
                if found.start() < start + _PIECE:
                    yield found.end()
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._beginnings:
                yield start + 1

    def begins(self, text: str) -> bool:
        return self._pattern.match(text) is not None


def _by_initial(ordered: list[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in groupby(ordered, lambda token: token[0]):
        yield first, [token[1:] for token in group]


def _any_of(ordered: list[str]) -> str:
    """A pattern in the shape of a tree: a flat list of thousands would be tried one by one."""
    if len(ordered) == 1 or not ordered[0]:
        return re.escape(ordered[0])
    return f"(?:{'|'.join(re.escape(c) + _any_of(rest) for c, rest in _by_initial(ordered))})"


@dataclass(frozen=True)
class _Structure:
    controls: ControlTokens
    any_control: _Finder
    turn_marks: _Finder  # those that open and close turns and results
    deleted: _Finder  # texts that the template deletes, which could join a token's halves


class Quoting:
    """For one prompt: `quote` what goes into the template, and `unquote` what comes out."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        if tokenizer not in _STRUCTURES:
            weak: Any = proxy(tokenizer)  # or the entry would keep its own key alive
            _STRUCTURES[tokenizer] = lru_cache(4)(partial(_structure, weak))
        self._structure = _STRUCTURES[tokenizer](template)
        self._count = 0

    def quote(self, value: Any) -> Any:
        """A text, or JSON data with its keys."""
        if isinstance(value, str):
            return self._broken(value, self._structure.any_control)
        if isinstance(value, Mapping):
            return {self._key(key): self.quote(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [item if type(item) in (int, float) else self.quote(item) for item in value]
        return value

    def quote_message(self, message: Message) -> Message:
        """System text is the application's own.

        A model writes its own marks of thoughts and calls, but it may also repeat what it read.
        """
        role, finders = message["role"], self._structure
        finder = finders.turn_marks if role == "assistant" else finders.any_control
        spoken = ("content", "reasoning")
        quoted = message | {k: self.quote(v) for k, v in message.items() if k not in spoken}
        if "reasoning" in message:
            quoted["reasoning"] = self._broken(message["reasoning"], finder)
        if role not in ("system", "developer"):
            quoted["content"] = [
                part | {"text": self._broken(part["text"], finder)} if "text" in part else part
                for part in message["content"]
            ]
        return quoted

    def unquote(self, rendered: str) -> str:
        controls = self._structure.controls
        if not (self._count or controls.have_other_spellings):
            return rendered
        pieces = rendered.split(_BREAK, 4 * _MOST_BREAKS)  # a template may print a text again
        return QuotingText.of("".join(pieces), list(accumulate(map(len, pieces[:-1]))), controls)

    def _key(self, key: Any) -> Any:
        """Some templates write a key as a tag. A name is left whole, for they look those up."""
        is_odd = isinstance(key, str) and not key.isidentifier()
        if is_odd and self._structure.any_control.begins(f"<{key}>"):
            self._count += 1
            return _BREAK + self.quote(key)
        return self.quote(key)

    def _broken(self, text: str, finder: _Finder) -> str:
        seams = (place - 1 for place in self._structure.deleted.breaks(text) if place > 1)
        places = set()
        for place in chain(finder.breaks(text), seams):
            places.add(place)
            self._count += 1
            if self._count > _MOST_BREAKS:
                raise RequestError(
                    f"The messages spell over {_MOST_BREAKS} control tokens, which is the limit.",
                    "messages",
                )
        if not places:
            return text
        ends = sorted(places)
        return _BREAK.join(text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True))


_STRUCTURES: WeakKeyDictionary[Tokenizer, Callable[[ChatTemplate], _Structure]] = (
    WeakKeyDictionary()
)


def _structure(tokenizer: Tokenizer, template: ChatTemplate) -> _Structure:
    """Control tokens are the special ones, and the added ones that the template writes."""
    sample = _sample(template, tokenizer.special_tokens_map)
    spellings = {}
    for index, token in tokenizer.added_tokens_decoder.items():
        spelling = token.content.strip()
        is_written = spelling in sample or spelling in template.source or spelling in MARKERS
        # Vocabularies also add words, signs and runs of spaces, which any template may hold.
        is_mark = len(spelling) > 1 and not spelling.replace(" ", "").isalnum()
        if spelling and (token.special or (is_written and is_mark)):
            spellings[index] = spelling
    turn_marks = (s for s in spellings.values() if s in sample and s not in MARKERS)
    return _Structure(
        ControlTokens(tokenizer.backend_tokenizer, spellings, tokenizer.unk_token_id),
        _Finder(spellings.values()),
        _Finder(turn_marks),
        _Finder({found[2] for found in _DELETION.finditer(template.source)}),
    )


def _sample(template: ChatTemplate, variables: Mapping[str, str]) -> str:
    """Every kind of turn that the template takes. It may put its marks together from pieces."""
    system, user, assistant, result = (
        {"role": role, "content": "text"} for role in ("system", "user", "assistant", "tool")
    )
    call_id = "probe1234"  # nine letters and digits, as Mistral's templates demand
    conversations: list[list[Message]] = [[user, assistant, user], [system, user]]
    spellings: list[Any] = [{}, "{}"]
    for arguments in spellings:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        conversations.append([user, called, result | {"tool_call_id": call_id}, assistant, user])
    texts = []
    for conversation in conversations:
        try:
            texts.append(template.render(conversation, None, True, False, variables))
        except TemplateLimitError:
            raise
        except RequestError:
            continue
    return "\n".join(texts)
