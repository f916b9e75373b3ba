"""The forms that a prompt can take, under vLLM's names."""

from __future__ import annotations

from typing import Any, TypedDict


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: dict[str, Any]  # {"image": a PIL image or a list}, or {"audio": a sound}
    mm_processor_kwargs: dict[str, Any]  # {"max_pixels": the area that its images shrink to}
    cache_salt: str  # only requests with the same salt share cached prefixes


class _TextOptions(_PromptOptions, total=False):
    text_pair: str  # for a cross-encoder: the document, with `prompt` as the query


class TextPrompt(_TextOptions):
    prompt: str


class _TokensOptions(_PromptOptions, total=False):
    prompt: str  # the text that the ids came from, repeated in the output


class TokensPrompt(_TokensOptions):
    prompt_token_ids: list[int]


class EmbedsPrompt(_TokensOptions):
    prompt_embeds: Any  # a torch tensor or an array, of [tokens, width]


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: str | list[int] | TextPrompt | TokensPrompt
    decoder_prompt: str | list[int] | TextPrompt | TokensPrompt | None  # how the output begins


PromptType = (
    str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt | ExplicitEncoderDecoderPrompt
)
