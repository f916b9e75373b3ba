"""Builds a tokenizer from the files that came before tokenizer.json. Its class says the rest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from selfright.protocol.errors import CheckpointError
from selfright.text.tokenization import sentencepiece
from selfright.text.tokenization.classes import apply_settings, usual_tokens
from selfright.text.tokenization.ranked_bytes import from_tekken, from_tiktoken, is_tiktoken

_PIECE_FILES = ("tokenizer.model", "sentencepiece.bpe.model")
_QWEN_LETTERS = {"Qwen2": r"\p{L}", "Qwen3_5": r"\p{L}\p{M}"}

Settings = dict[str, Any]  # as in tokenizer_config.json


def read_vocabulary(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    """Adds the class's own special tokens to `settings`."""
    schemes = (
        (("vocab.json", "merges.txt"), _byte_level, ("GPT2", "Roberta", *_QWEN_LETTERS)),
        (("vocab.txt",), _word_piece, ("Bert",)),
        *(((name,), _pieces, sentencepiece.CLASSES) for name in _PIECE_FILES),
        (("tekken.json",), _tekken, (*sentencepiece.CLASSES, "MistralCommonBackend")),
        (("tiktoken.model",), _kimi, ("TikToken",)),
    )
    present = [each for each in schemes if all((folder / name).is_file() for name in each[0])]
    # Those of its own class come first.
    for names, read, kinds in sorted(present, key=lambda each: kind not in each[2]):
        if kind not in (None, *kinds):
            raise CheckpointError(
                f"{folder} has no tokenizer.json, and Selfright cannot build its tokenizer_class, "
                f"{kind}, from {names[0]}. Save the tokenizer again with transformers, or "
                "tokenize with that and pass --skip-tokenizer-init."
            )
        try:
            return read(folder, kind, settings)
        except Exception as error:  # the library raises plain Exceptions
            files = folder / " with ".join(names)
            raise CheckpointError(f"{files} is not a valid tokenizer: {error}.") from error
    raise CheckpointError(
        f"{folder} holds no tokenizer: it needs tokenizer.json, tokenizer.model, tekken.json, "
        "tiktoken.model, vocab.json with merges.txt, or vocab.txt. Name another with --tokenizer, "
        "such as the base model's, or work on token ids with --skip-tokenizer-init."
    )


def token_text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _pieces(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    data = next(filter(Path.is_file, map(folder.joinpath, _PIECE_FILES))).read_bytes()
    if data.startswith(b"version "):
        raise ValueError("it is a Git LFS pointer, which git lfs pull replaces")
    if is_tiktoken(data):
        from selfright.weights.gguf.tokenizer import gpt4_style

        return from_tiktoken(data, settings, *gpt4_style(r"\p{L}", 3))
    return sentencepiece.from_sentencepiece(data, kind, settings)


def _kimi(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    from selfright.weights.gguf.tokenizer import KIMI

    return from_tiktoken((folder / "tiktoken.model").read_bytes(), settings, *KIMI)


def _tekken(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    return from_tekken((folder / "tekken.json").read_bytes())


def _word_piece(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    settings |= usual_tokens("Bert") | settings
    unknown = token_text(settings["unk_token"])
    pieces = models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=unknown)
    backend = tokenizers.Tokenizer(pieces)
    apply_settings(backend, "Bert", settings)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(*_ids(backend, settings, "sep", "cls"))
    return backend


def _byte_level(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    pieces = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend = tokenizers.Tokenizer(pieces)
    prefix = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    backend.decoder = decoders.ByteLevel()
    if kind == "Roberta":
        settings |= usual_tokens(kind) | settings
        backend.post_processor = processors.RobertaProcessing(
            *_ids(backend, settings, "sep", "cls")
        )
        return backend
    if kind in _QWEN_LETTERS:
        from selfright.weights.gguf.tokenizer import gpt4_style

        words = pre_tokenizers.Split(Regex(*gpt4_style(_QWEN_LETTERS[kind], 1)), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return backend


def add_ends(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """add_bos_token and add_eos_token, for a tokenizer that has no rule of its own."""
    before, after = (
        _ids(backend, settings, role)
        if settings.get(f"add_{role}_token") and settings.get(f"{role}_token")
        else []
        for role in ("bos", "eos")
    )

    def around(text: str) -> list[str]:
        return [*(token for token, _ in before), text, *(token for token, _ in after)]

    if before or after:
        backend.post_processor = processors.TemplateProcessing(
            around("$A"), around("$A") + around("$B"), list(dict.fromkeys(before + after))
        )


def _ids(backend: tokenizers.Tokenizer, settings: Settings, *roles: str) -> list[tuple[str, int]]:
    tokens = [token_text(settings[f"{role}_token"]) for role in roles]
    if missing := [token for token in tokens if backend.token_to_id(token) is None]:
        raise ValueError(f"it lacks the token {missing[0]}")
    return [(token, backend.token_to_id(token)) for token in tokens]
