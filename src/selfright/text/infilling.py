"""Fill in the middle: a prompt that asks a code model for what lies between two texts."""

from __future__ import annotations

from dataclasses import dataclass

from selfright.protocol.errors import RequestError
from selfright.text.tokenization.tokenizer import Tokenizer

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# What stands before the prefix, before the suffix, and before the middle.
_MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    tuple(f"<{_BAR}fim▁{part}{_BAR}>" for part in ("begin", "hole", "end")),  # DeepSeek
)
# In training these follow the middle, but a chat model's settings need not list them as ends.
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<fim_pad>", "<file_sep>"),
)


@dataclass(frozen=True)
class Infilling:
    marks: tuple[str, ...]
    end_tokens: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Infilling:
        added = tokenizer.get_added_vocab()
        for marks in _MARKS:
            if all(mark in added for mark in marks):
                return cls(marks, [added[end] for end in (*marks, *_ENDS) if end in added])
        raise RequestError(
            "suffix needs a model that fills in the middle with the tokens of Qwen2.5-Coder, "
            "StarCoder or DeepSeek-Coder, and this one has none of them. Leave suffix out, or "
            "put the model's own tokens in the prompt.",
            "suffix",
        )

    def prompt(self, prefix: str, suffix: str) -> str:
        before_prefix, before_suffix, before_middle = self.marks
        return f"{before_prefix}{prefix}{before_suffix}{suffix}{before_middle}"
