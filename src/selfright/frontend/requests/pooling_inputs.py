"""From a text or a pair to the tokens that a pooling model was trained on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from selfright.frontend.requests.bulk_tokenizing import TokenizedText, tokenized_ahead
from selfright.models.pooling.sentence_inputs import InputFormat, TemplateUse
from selfright.protocol.errors import RequestError
from selfright.text.tokenization.classes import lower_case
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.text.tokenization.truncation import cut_and_join

# What clients call the two sides of a search.
_ROLES = {
    **dict.fromkeys(("query", "search_query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage"), "document"),
}
# By these, sentence-transformers tells a template that reads lists of parts.
_READS_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_SAMPLED_IDS = 512
_IDS_LOST_AT_SEAMS = 4


class Purpose(NamedTuple):
    prompt: str = ""
    role: str | None = None  # "query" or "document"


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]  # a pair's
    prompt_length: int = 0  # with any special tokens before the prompt


def purpose_of(format: InputFormat, prompt_name: str | None, input_type: str | None) -> Purpose:
    role = _ROLES.get(input_type or "")
    if prompt_name is None and input_type is None:
        return Purpose(format.default_prompt)
    name = prompt_name or (input_type if input_type in format.prompts else role)
    named = [name for name, prompt in format.prompts.items() if prompt]
    if name is not None and name in format.prompts:
        return Purpose(format.prompts[name], role)
    if not named and prompt_name in (None, *_ROLES):  # it embeds every kind of text alike
        return Purpose("", role)
    param = "input_type" if prompt_name is None else "prompt_name"
    has = f"Its prompts are {', '.join(named)}" if named else "It has none: put it in the text"
    asked = str(input_type if prompt_name is None else prompt_name)[:100]
    raise RequestError(f"This model has no prompt for the {param} {asked!r}. {has}.", param)


def tells_roles_apart(format: InputFormat) -> bool:
    """Whether searching with it means giving each text its role, in place of the default prompt."""
    has_prompts = any(format.prompts.get(role) for role in ("query", "document"))
    return has_prompts or not format.default_prompt


class InputEncoder:
    def __init__(self, format: InputFormat, tokenizer: Tokenizer, raw_text: bool) -> None:
        self._format = format
        self._tokenizer = tokenizer
        self._raw_text = raw_text
        if format.lower_case:
            lower_case(tokenizer.backend_tokenizer)
        # There are as few of each as the model has prompts.
        self._prompt_length = lru_cache(None)(self._count_prompt)
        self._ending = lru_cache(None)(self._find_ending)

    def encode(
        self,
        texts: list[str],
        purpose: Purpose,
        most: int,
        add_special_tokens: bool,
        side: str | None = None,
    ) -> Tokens:
        """One text or a pair, cut to `most` tokens. With no `side`, the tokenizer's is cut."""
        if side == "left" and len(texts) == 1 and (purpose.prompt or self._format.template):
            # The model's prompt and template stay, and only the text loses its beginning.
            frame = len(self.encode([""], purpose, 2**16, add_special_tokens).ids)
            texts = [self._tokenizer.cut_text(texts[0], max(most - frame, 1), side, "prompt")]
            side = "right"
        if use := self._format.template:
            ending = self._ending(use, purpose, len(texts))
            ids = self._templated(use, texts, purpose, most, side)
            if len(ids) == most and use.keeps_ending and ending:
                ids[-len(ending) :] = ending[-most:]
            return Tokens(ids, [])
        special = add_special_tokens and self._format.add_special_tokens
        first, *second = texts
        skipped = self._prompt_length(purpose.prompt, special)
        if isinstance(first, TokenizedText) and first.prefix == purpose.prompt and not second:
            backend = self._tokenizer.backend_tokenizer
            side = side or self._tokenizer.truncation_side
            ids = cut_and_join(backend, [first.encoding], most, special, side).token_ids
            return Tokens(ids, [], skipped)
        if purpose.prompt:
            first = purpose.prompt + first
        if second:
            spared = self._format.spared
            pair = self._tokenizer.encode_pair(
                first, second[0], most, "prompt", special, spared, side
            )
            return Tokens(*pair, skipped)
        return Tokens(
            self._tokenizer.encode_within(first, most, special, "prompt", side), [], skipped
        )

    def ahead(self, prompts: Sequence[Any], purpose: Purpose) -> Iterator[Any]:
        """The same prompts, which `encode` will find quicker to take."""
        if self._format.template:
            return iter(prompts)
        return tokenized_ahead(self._tokenizer.backend_tokenizer, prompts, purpose.prompt)

    @cached_property
    def boundary(self) -> tuple[int, int] | None:
        """A special token that every text gets, and where: 0 for the start, or -1 for the end."""
        ids = self.encode(["a"], Purpose(), 2**16, True).ids
        special = self._tokenizer.special_ids - {self._tokenizer.unk_token_id}
        return next(((ids[at], at) for at in (0, -1) if ids and ids[at] in special), None)

    def could_have_made(self, ids: list[int]) -> bool:
        """A tokenizer's own ids come back from their text, but for a few at a cut or a join.

        Of another tokenizer's, only some in a hundred do not, so a short list passes.
        """
        ids = ids[:_SAMPLED_IDS]
        again = self._tokenizer.encode(self._tokenizer.decode(ids), add_special_tokens=False)
        return (Counter(ids) - Counter(again)).total() <= _IDS_LOST_AT_SEAMS

    def _count_prompt(self, prompt: str, add_special_tokens: bool) -> int:
        ids = self._tokenizer.encode(prompt, add_special_tokens) if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self._tokenizer.all_special_ids)

    def _templated(
        self,
        use: TemplateUse,
        texts: list[str],
        purpose: Purpose,
        most: int,
        side: str | None = None,
    ) -> list[int]:
        from selfright.text.chat.quoting import Quoting

        template = self._tokenizer.template(use.source)
        quoting = None if self._raw_text else Quoting(self._tokenizer, template)
        roles = ["user"] if len(texts) == 1 else ["query", "document"]
        turns = [("system", purpose.prompt)] * bool(purpose.prompt)
        turns += zip(roles, quoting.quote(texts) if quoting else texts, strict=True)
        in_parts = use.format == "structured" or (
            use.format == "auto" and any(sign in template.source for sign in _READS_PARTS)
        )
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in turns
        ]
        task = {"task": purpose.role} if purpose.role else {}
        variables = {**self._tokenizer.special_tokens_map, **task, **use.variables}
        text = template.render(
            messages, None, use.add_generation_prompt, use.continue_final_message, variables
        )
        text = quoting.unquote(text) if quoting else text
        return self._tokenizer.encode_within(text, most, False, "prompt", side)

    def _find_ending(self, use: TemplateUse, purpose: Purpose, count: int) -> list[int]:
        """The tokens that follow any input. Refuses a template that leaves a text out."""

        def render(*texts: str) -> list[int]:
            return self._templated(use, list(texts[:count]), purpose, 2**16)

        short, long = render("0", "0"), render("1 2 3 4", "1 2 3 4")
        if short == render("1 2 3 4", "0") or (count == 2 and short == render("0", "1 2 3 4")):
            roles = "user" if count == 1 else "query or document"
            raise RequestError(
                f"This model's chat template leaves out a message whose role is {roles}. Give it "
                "one that has them with --chat-template.",
                "model",
            )
        pairs = zip(reversed(short), reversed(long), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
