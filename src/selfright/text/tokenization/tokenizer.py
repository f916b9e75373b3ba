"""The tokenizer, with what scripts use of a transformers tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from selfright.text.tokenization.core import TokenizerCore
from selfright.text.tokenization.encoding import BatchEncoding, pad_batch
from selfright.text.tokenization.files import (
    NAMED_TOKENS,
    read_tokenizer,
)


class Tokenizer(TokenizerCore):
    """Its methods have the names, defaults and results of those in transformers."""

    @classmethod
    def load(cls, path: str | Path, chat_template: str | None = None) -> Tokenizer:
        """From a local folder or .gguf file. `chat_template` is a file, or a template's source."""
        tokenizer = cls(*read_tokenizer(Path(path)), name=str(path))
        if chat_template is not None:
            from selfright.text.templates.option import read_template_option

            special = tokenizer.special_tokens_map
            tokenizer.chat_template = read_template_option(chat_template, special)
        return tokenizer

    def __len__(self) -> int:
        return self.vocab_limit

    @property
    def special_tokens_map(self) -> dict[str, str]:
        usual = {role: token for role in NAMED_TOKENS if (token := getattr(self, role))}
        return usual | self.model_tokens

    @property
    def all_special_tokens(self) -> list[str]:
        tokens = [*self.special_tokens_map.values(), *self.additional_special_tokens]
        return list(dict.fromkeys(tokens))

    @property
    def all_special_ids(self) -> list[int | None]:
        return [self._token_id(token) for token in self.all_special_tokens]

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool = True,
    ) -> BatchEncoding:
        single = isinstance(text, str)
        texts = [text] if isinstance(text, str) else list(text)
        length = max_length or self.model_max_length
        if truncation is None:
            truncation = max_length is not None and not padding
        if truncation and truncation != "do_not_truncate":
            rows = [self.encode_within(t, length, add_special_tokens, "text") for t in texts]
        else:
            rows = self._encode(texts, add_special_tokens, "text")
        batch = pad_batch(rows, padding, length, self.pad_token_id, self.padding_side)
        if not return_attention_mask:
            del batch["attention_mask"]
        if return_tensors is not None:
            return batch.as_tensors(return_tensors)
        return BatchEncoding({name: rows[0] for name, rows in batch.items()}) if single else batch

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        return self(text, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens)))

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,  # transformers ignores it for BPE too
    ) -> Any:
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = [ids] if isinstance(ids, Integral) else list(ids)
        if ids and not isinstance(ids[0], Integral):
            return self.batch_decode(ids, skip_special_tokens)
        return self.backend_tokenizer.decode_batch([ids], skip_special_tokens)[0]

    def batch_decode(
        self,
        sequences: Iterable[Any],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        rows = sequences.tolist() if hasattr(sequences, "tolist") else list(sequences)
        if rows and isinstance(rows[0], Integral):
            rows = [rows]
        return [self.decode(row, skip_special_tokens) for row in rows]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            return self._token_id(tokens)
        return [self._token_id(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, Integral):
            return self.backend_tokenizer.id_to_token(ids)
        skipped = set(self.all_special_ids) if skip_special_tokens else set()
        return [self.backend_tokenizer.id_to_token(i) for i in map(int, ids) if i not in skipped]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab(with_added_tokens=True))

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: index for index, token in sorted(self.added_tokens_decoder.items())}

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, str]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        template = self.template(chat_template, with_tools=tools is not None)
        variables = {**self.special_tokens_map, "documents": documents, **variables}
        batched = bool(conversation) and isinstance(conversation[0], list | tuple)
        texts = [
            template.render(
                [{k: v for k, v in dict(message).items() if v is not None} for message in chat],
                tools,
                add_generation_prompt,
                continue_final_message,
                variables,
            )
            for chat in (conversation if batched else [conversation])
        ]
        text = texts if batched else texts[0]
        if not tokenize:
            return text
        encoded = self(
            text,
            add_special_tokens=False,
            padding=padding,
            truncation=truncation,
            max_length=max_length,
            return_tensors=return_tensors,
        )
        return encoded if return_dict else encoded["input_ids"]
